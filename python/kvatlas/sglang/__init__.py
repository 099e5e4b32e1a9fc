"""The HiCache storage back end that adds a disk tier and peers to SGLang, and publishes its cache to the routers.

Name this module and the class `Store` in --hicache-storage-backend-extra-config. This package only translates. The
decisions are made in kvatlas._offload.
"""

from typing import Any


def __getattr__(name: str) -> Any:
    """Imports SGLang only when the back end is asked for."""
    if name != "Store":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from kvatlas.sglang._store import Store

    return Store
