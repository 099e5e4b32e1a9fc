"""The connector that adds host and disk tiers and peers to TensorRT-LLM, and publishes its cache to the routers.

Name this module in `kv_connector_config`, with the classes `KvatlasScheduler` and `KvatlasWorker`. That configuration
has no room for settings, so they come from the KVATLAS_ variables. This package only translates. The decisions are made
in kvatlas._offload.
"""

from typing import Any


def __getattr__(name: str) -> Any:
    """Imports TensorRT-LLM only when the connector is asked for."""
    if name not in ("KvatlasScheduler", "KvatlasWorker"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from kvatlas.trtllm import _connector

    return getattr(_connector, name)
