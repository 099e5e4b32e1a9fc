"""Model folders without weights: the shapes of real models, and a tokenizer with a word for each token."""

import json

COMMON = {"max_position_embeddings": 131072, "tie_word_embeddings": False, "dtype": "bfloat16", "head_dim": 128}
SMALL = COMMON | {
    "vocab_size": 2048,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}
LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "rope_theta": 500000.0}

# Each small model has two layers in its largest cache group, so a token takes the same room in all of their pools.
SMALL_VALUES_PER_TOKEN = 2 * 2 * 2 * 128
MODELS = {
    "llama": SMALL | LLAMA | {"num_hidden_layers": 2},
    "window": SMALL
    | {
        "architectures": ["Gemma3ForCausalLM"],
        "model_type": "gemma3_text",
        "num_hidden_layers": 6,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2,
        "sliding_window": 128,
        "query_pre_attn_scalar": 128,
    },
    "mamba": SMALL
    | {
        "architectures": ["NemotronHForCausalLM"],
        "model_type": "nemotron_h",
        "hybrid_override_pattern": "M*M-M*",
        "mamba_num_heads": 8,
        "mamba_head_dim": 64,
        "ssm_state_size": 32,
        "n_groups": 1,
        "chunk_size": 64,
    },
    # Llama 3 8B, with a smaller vocabulary.
    "8b": COMMON
    | LLAMA
    | {
        "vocab_size": 49152,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    },
}


def write_model(name, folder):
    folder.mkdir(parents=True, exist_ok=True)
    words = {f"t{token}": token for token in range(MODELS[name]["vocab_size"])}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": words, "unk_token": "t0"},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
    (folder / "config.json").write_text(json.dumps(MODELS[name]))
    return folder
