"""The connector that adds host and disk tiers to vLLM, and publishes vLLM's cache to the routers.

Load it in --kv-transfer-config with `"kv_connector": "KvatlasConnector", "kv_connector_module_path": "kvatlas.vllm"`.
"""

from typing import Any


def __getattr__(name: str) -> Any:
    """Imports vLLM only when the connector is asked for, and only after checking its version."""
    if name != "KvatlasConnector":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from importlib.metadata import version

    from kvatlas.vllm._support import check_version

    check_version(version("vllm"))
    from kvatlas.vllm._connector import KvatlasConnector

    return KvatlasConnector
