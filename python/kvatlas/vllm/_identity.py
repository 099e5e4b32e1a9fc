"""Derives names from vLLM's configuration.

Some identify the weights and the KV format, so that blocks on disk are reused only where they are valid. The others
are the folders and addresses that the scheduler and the tensor-parallel ranks must agree on.
"""

import hashlib
import os
import tempfile
from pathlib import Path
from typing import Any

from kvatlas.vllm._settings import Settings

WEIGHT_SUFFIXES = {".safetensors", ".bin", ".pt", ".pth", ".gguf"}


def digest(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


def weight_files(location: str) -> list[tuple[str, int, int]]:
    """Returns the name, size and modification time of each local weight file. A model on a hub has none."""
    path = Path(location)
    files = sorted(path.iterdir()) if os.path.isdir(path) else [path]
    found = [(file.name, file.stat()) for file in files if file.suffix in WEIGHT_SUFFIXES and os.path.isfile(file)]
    return [(name, status.st_size, status.st_mtime_ns) for name, status in found]


def weights_revision(config: Any, settings: Settings) -> str:
    """Identifies the weights. The `revision` setting replaces the files' times, which change when they are copied."""
    model = config.model_config
    found = settings.revision or (
        model.revision,
        getattr(model.hf_config, "_commit_hash", None),
        weight_files(model.model),
    )
    draft = config.speculative_config and (config.speculative_config.method, config.speculative_config.model)
    return repr((found, model.hf_config.to_json_string(), config.load_config.load_format == "dummy", draft))


def kv_format(config: Any, kv_cache_config: Any, vllm_version: str) -> str:
    model, group = config.model_config, kv_cache_config.kv_cache_groups[0]
    layers = config.compilation_config.static_forward_context
    backends = [layers[name].get_attn_backend().get_name() for name in group.layer_names if name in layers]
    types = (model.dtype, model.quantization, config.cache_config.cache_dtype)
    return repr((vllm_version, types, kv_cache_config.kv_cache_layout, group.block_size, backends))


def disk_dir(config: Any, settings: Settings) -> str:
    """Each data-parallel rank gets a subfolder, because the ranks share their settings but not their caches."""
    return os.path.join(settings.disk_dir, f"dp-{config.parallel_config.data_parallel_index}")


def group_name(config: Any) -> str:
    return str(config.kv_transfer_config.engine_id)


def socket_folder(config: Any) -> Path:
    return Path(tempfile.gettempdir()) / f"kvatlas-{os.getuid()}-{digest(group_name(config)):016x}"


def leader_address(config: Any, settings: Settings) -> str:
    rank = config.parallel_config.data_parallel_index
    if not settings.leader_address:
        return f"ipc://{socket_folder(config)}/leader"
    host, _, port = settings.leader_address.rpartition(":")
    if settings.leader_address.startswith("tcp://") and port.isdigit():
        return f"{host}:{int(port) + rank}"
    return f"{settings.leader_address}-{rank}" if rank else settings.leader_address
