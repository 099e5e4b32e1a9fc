"""The part of trtllm-serve that hands out KV events, in the form that its KVCacheEventSerializer writes."""

import collections
import itertools
import threading

from fake_worker import FakeWorker


def created(*blocks_in_levels):
    return {"type": "created", "num_blocks_per_cache_level": blocks_in_levels}


def block(name, tokens, level=0, **fields):
    described = [{"type": "unique_token", "token_id": token, "token_extra_id": 0} for token in tokens]
    return {
        "type": "stored_block",
        "block_hash": name,
        "tokens": described,
        "cache_level": level,
        "priority": 35,
    } | fields


def stored(*blocks, parent=None, **fields):
    return {"type": "stored", "parent_hash": parent, "blocks": blocks} | fields


def removed(*names):
    return {"type": "removed", "block_hashes": names}


def moved(name, old, new):
    change = {"type": "event_diff", "old_value": old, "new_value": new}
    return {"type": "updated", "block_hash": name, "cache_level": change, "priority": None}


class FakeTrtllm:
    def __init__(self, routes=None):
        self._lock, self._queue, self.answers = threading.Lock(), [], None
        self.restart()
        self.server = FakeWorker({"/kv_cache_events": self._poll} | (routes or {}))
        self.url = self.server.url

    def restart(self):
        self._ids = collections.defaultdict(itertools.count)

    def send(self, *events, window=4096, rank=None, lost=False):
        of_rank = {} if rank is None else {"attention_dp_rank": rank}
        numbered = [
            {"event_id": next(self._ids[rank]), "data": data, "window_size": window} | of_rank for data in events
        ]
        with self._lock:
            self._queue += [] if lost else numbered

    def _poll(self, handler):
        if self.answers:
            return handler.reply(*self.answers)
        with self._lock:
            events, self._queue = self._queue, []
        return handler.reply(200, events)

    def close(self):
        self.server.shutdown()
        self.server.server_close()
