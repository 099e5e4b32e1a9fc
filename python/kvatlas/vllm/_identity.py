"""Says, from vLLM's configuration, what the bytes on disk mean. If either text changes, the disk tier starts empty."""

from typing import Any

from kvatlas._offload.groups import CacheGroups
from kvatlas._offload.identity import weight_files
from kvatlas._offload.settings import Settings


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


def kv_format(config: Any, kv_cache_config: Any, groups: CacheGroups, vllm_version: str) -> str:
    model, all_groups = config.model_config, kv_cache_config.kv_cache_groups
    layers = config.compilation_config.static_forward_context
    names = [name for group in groups.all for name in all_groups[group.index].layer_names]
    backends = [layers[name].get_attn_backend().get_name() for name in names if name in layers]
    types = (model.dtype, model.quantization, config.cache_config.cache_dtype)
    text = repr((vllm_version, types, kv_cache_config.kv_cache_layout, groups.chain.block_size, backends))
    for group in groups.all if len(all_groups) > 1 else ():
        text += repr((group.index, group.kind, group.span, list(all_groups[group.index].kv_cache_specs.items())))
    return text
