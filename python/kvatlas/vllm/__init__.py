"""The connector that adds host and disk tiers to vLLM, and publishes vLLM's cache to the routers.

Load it in --kv-transfer-config with `"kv_connector": "KvatlasConnector", "kv_connector_module_path": "kvatlas.vllm"`.
This package only translates. The decisions are made in kvatlas._offload, which other engines' connectors share.
"""

from typing import Any


def __getattr__(name: str) -> Any:
    """Imports vLLM only when the connector is asked for, and first checks that it has what the connector uses."""
    if name != "KvatlasConnector":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from importlib.metadata import version

    from kvatlas.vllm._contract import check_contract, check_overrides

    check_contract(version("vllm"))
    from kvatlas.vllm._connector import KvatlasConnector

    check_overrides(KvatlasConnector, version("vllm"))
    return KvatlasConnector
