"""Qwen's vocabulary, the chat templates of many models, and a real vLLM whose tiny model uses them."""

import base64
import functools
import json
import os
from pathlib import Path

import tiktoken
from harness import eventually, request

PACKAGES = next(Path(os.environ["KVATLAS_TEMPLATES_PYTHON"]).parents[1].glob("lib/*/site-packages"))
QWEN_FILE = PACKAGES / "dashscope/resources/qwen.tiktoken"
QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN_SPECIALS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>"]
QWEN_SPECIALS += [f"<{slash}{tag}>" for tag in ("think", "tool_call", "tool_response") for slash in ("", "/")]
BLOCK = 32
# The checks have a network namespace to themselves.
URL, EVENTS, REPLAY = "http://127.0.0.1:8001", "tcp://127.0.0.1:5600", "tcp://127.0.0.1:5700"


def template(name):
    return (PACKAGES / f"trl/chat_templates/{name}.jinja").read_text()


@functools.cache
def qwen_ranks():
    return {base64.b64decode(token): int(rank) for token, rank in map(str.split, QWEN_FILE.read_text().splitlines())}


def qwen_encoding(specials=QWEN_SPECIALS):
    ids = {token: len(qwen_ranks()) + n for n, token in enumerate(specials)}
    return tiktoken.Encoding("qwen", pat_str=QWEN_PATTERN, mergeable_ranks=qwen_ranks(), special_tokens=ids)


def write_model(folder, template_name, sees):
    """A model without weights. With `sees`, it is a LLaVA that takes images."""
    from transformers.convert_slow_tokenizer import TikTokenConverter

    folder.mkdir()
    tokenizer = TikTokenConverter(str(QWEN_FILE), QWEN_PATTERN, extra_special_tokens=QWEN_SPECIALS).converted()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(template(template_name))
    size = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
    llama = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "max_position_embeddings": 131072} | size
    llama["vocab_size"] = tokenizer.get_vocab_size()
    files = {"config": llama}
    files["tokenizer_config"] = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>"}
    if sees:
        clip = {"model_type": "clip_vision_model", "image_size": 112, "patch_size": 14, "hidden_act": "relu"} | size
        files["config"] = {"architectures": ["LlavaForConditionalGeneration"], "model_type": "llava"}
        files["config"] |= {"text_config": llama, "vision_config": clip, "vision_feature_layer": -1}
        files["config"]["projector_hidden_act"] = "relu"
        files["config"]["image_token_index"] = tokenizer.token_to_id("<|image_pad|>")
        files["preprocessor_config"] = {"image_processor_type": "CLIPImageProcessor", "crop_size": 112, "size": 112}
        files["processor_config"] = {"processor_class": "LlavaProcessor", "image_token": "<|image_pad|>"}
        files["processor_config"] |= {"patch_size": 14, "num_additional_image_tokens": 1}
        files["processor_config"]["vision_feature_select_strategy"] = "default"
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def start_vllm(stage, *flags, template_name="qwen3", sees=False):
    write_model(stage.folder / "model", template_name, sees)
    events = {"enable_kv_cache_events": True, "endpoint": "tcp://*:5600", "replay_endpoint": "tcp://*:5700"}
    server = stage.start(
        *(os.environ["KVATLAS_VLLM_PYTHON"], "-m", "vllm.entrypoints.cli.main", "serve", stage.folder / "model"),
        *("--host", "127.0.0.1", "--port", URL.rpartition(":")[2], "--served-model-name", "m"),
        *("--load-format", "dummy", "--dtype", "float32", "--enforce-eager", "--worker-cls", "cpu_worker.Worker"),
        *("--kernel-config", '{"enable_jit_warmup": false}', "--max-num-seqs", 4, "--block-size", BLOCK),
        *("--kv-cache-memory-bytes", 256 << 20, "--max-num-batched-tokens", 1024, "--enable-prompt-tokens-details"),
        *("--kv-events-config", json.dumps(events), "--distributed-executor-backend", "uni", *flags),
        env={"VLLM_ENGINE_READY_TIMEOUT_S": "1200", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"},
    )

    def is_up():
        assert server.child.poll() is None, server.log[-5000:]
        try:
            return request("GET", f"{URL}/health").status == 200
        except OSError:
            return False

    eventually(is_up, timeout=1000)
    return server
