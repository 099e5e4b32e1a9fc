"""Fills a folder with a tiny model that has no weights and a token for each ASCII character, and a LoRA adapter."""

import json
import sys
from pathlib import Path

import numpy
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models

WIDTH, RANK = 64, 8

model, adapter = Path(sys.argv[1], "model"), Path(sys.argv[1], "adapter")
model.mkdir(parents=True, exist_ok=True)
vocabulary = {chr(code): code for code in range(128)}
tokenizer = Tokenizer(models.BPE(vocabulary, merges=[]))
tokenizer.decoder = decoders.Fuse()
tokenizer.save(str(model / "tokenizer.json"))
template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
(model / "tokenizer_config.json").write_text(json.dumps(config))
config = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": len(vocabulary),
    "max_position_embeddings": 4096,
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}
(model / "config.json").write_text(json.dumps(config))

adapter.mkdir(exist_ok=True)
config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": ["q_proj"]}
(adapter / "adapter_config.json").write_text(json.dumps(config))
random = numpy.random.default_rng(0)
weights = {
    f"base_model.model.model.layers.0.self_attn.q_proj.lora_{half}.weight": random.random(shape, numpy.float32)
    for half, shape in (("A", (RANK, WIDTH)), ("B", (WIDTH, RANK)))
}
save_file(weights, adapter / "adapter_model.safetensors")
