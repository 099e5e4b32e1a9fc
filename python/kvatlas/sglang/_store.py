"""The class that SGLang loads in each rank, below its own host cache. Lookups, reads and writes each have a thread."""

import itertools
import logging
import uuid
from typing import Any, NoReturn

from sglang.srt.mem_cache.hicache_storage import HiCacheStorage, PoolName
from sglang.srt.runtime_context import get_model, get_serving

from kvatlas._offload.groups import CacheGroup, CacheGroups
from kvatlas._offload.pages import Page, PageStore
from kvatlas._offload.placement import Placement
from kvatlas._offload.rank import Rank
from kvatlas._offload.tiers import Tiers
from kvatlas.sglang import _memory as memory
from kvatlas.sglang import _support as support

logger = logging.getLogger("sglang.kvatlas")


class Store(HiCacheStorage):  # type: ignore[misc]
    requires_rank_local_backup = True
    # Only with this do writes carry their tokens. The events themselves go to NATS, which needs no tokens after a
    # restart.
    publishes_kv_events = True

    def __init__(self, storage_config: Any, options: Any = None) -> None:
        self._config, self._settings = storage_config, support.rank_settings(storage_config)
        self._tiers: Tiers | None = None

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: str) -> None:
        if host_pool_name != PoolName.KV:
            self.close()
            raise support.refuse(
                f"a hit also needs its pool {host_pool_name!r}, and only models of full attention or MLA, without a "
                "draft model, are served"
            )

    def on_host_pools_registered(self) -> None:
        pool, settings, model = self.mem_pool_host, self._settings, get_model()
        sockets = support.event_sockets() if settings.nats else None
        placement = Placement(settings, uuid.uuid4().hex, dp_rank=support.dp_rank())
        self._rank: Rank | None = Rank(
            placement,
            0,
            memory.borrow(pool),
            {},
            model=model.model_path,
            revision=support.weights_revision(settings),
            kv_format=support.kv_format(self._config, pool),
        )
        self._tiers = Tiers(
            placement,
            CacheGroups([CacheGroup(0, "full", pool.page_size)]),
            model=get_serving().served_model_name or model.model_path,
            log=logger,
            device_blocks=pool.device_capacity_tokens // pool.page_size,
        )
        self._pages = PageStore(self._tiers)
        if sockets is not None:
            self._tiers.offloader.watch_engine("sglang", *sockets)

    def batch_exists(self, keys: list[str], extra_info: Any = None) -> int:
        return self._pages.count([bytes.fromhex(key) for key in keys])

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

    def batch_get_v1(self, keys: list[str], host_indices: Any, extra_info: Any = None) -> list[bool]:
        loaded = self._pages.load([bytes.fromhex(key) for key in keys], self._places(host_indices))
        return [position < loaded for position in range(len(keys))]

    def batch_set_v1(self, keys: list[str], host_indices: Any, extra_info: Any = None) -> list[bool]:
        described = (extra_info.extra_info or {}).get("kv_event_metadata") or {}
        events = [described[key] for key in itertools.takewhile(described.__contains__, keys)]
        stored = 0
        if events:
            # With EAGLE each token comes paired with the next.
            tokens = [[each[0] if isinstance(each, tuple) else each for each in event.token_ids] for event in events]
            pages = list(map(Page, map(bytes.fromhex, keys), tokens, self._places(host_indices)))
            parent = bytes.fromhex(extra_info.prefix_keys[-1]) if extra_info.prefix_keys else None
            stored = self._pages.store(parent, pages, events[0].lora_name, events[0].cache_salt)
        return [position < stored for position in range(len(keys))]

    def _places(self, host_indices: Any) -> list[int]:
        size = self.mem_pool_host.page_size
        return [index // size for index in host_indices[::size].tolist()]

    def clear(self) -> None:
        if self._tiers is not None:
            self._tiers.offloader.reset()

    def close(self) -> None:
        tiers, self._tiers = self._tiers, None
        if tiers is not None:
            tiers.close()
        self._rank = None

    def _copy_by_value(self, *arguments: Any, **options: Any) -> NoReturn:
        raise support.refuse("it asks for pages by value, which it does not do with interface_v1")

    get = set = batch_get = batch_set = _copy_by_value
