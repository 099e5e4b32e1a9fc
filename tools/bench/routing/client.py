"""Plays sessions against a router, checks every reply, and sums them up. Each running session has a thread."""

import http.client
import json
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean
from typing import Any
from urllib.parse import urlsplit

from routing.traffic import Session, Turn, endless, prompt_of

RAMP_UP_S = 300
# In real seconds. No server closes an idle connection this soon.
MAX_IDLE_S = 2


@dataclass(frozen=True)
class Scale:
    """How a run is made small. Every time that is given or reported is one of the full-sized fleet."""

    prompts: int  # Prompts and caches have one token for this many.
    replies: int  # Replies have one token for this many.
    speed: float  # Time passes this many times as fast.


@dataclass
class Record:
    sent_s: float
    first_token_s: float = math.inf
    ended_s: float = math.inf
    prompt_tokens: int = 0
    cached_tokens: int = 0
    queue_s: float = 0
    failure: str = ""


def summarize(records: list[Record], duration_s: float) -> dict[str, Any]:
    """A turn that still waits at the end counts in the TTFT with its wait so far, so starving one hides nothing."""
    sent = [record for record in records if record.sent_s < duration_s]
    failures = [record.failure for record in sent if record.failure and record.ended_s <= duration_s]
    served = [record for record in sent if record.ended_s <= duration_s and not record.failure]
    waits = sorted(min(r.first_token_s, r.ended_s, duration_s) - r.sent_s for r in sent) or [0]
    return {
        "turns": len(served),
        "hit_rate": round(sum(r.cached_tokens for r in served) / max(sum(r.prompt_tokens for r in served), 1), 4),
        "ttft_s": {
            "mean": round(fmean(waits), 2),
            "p50": round(waits[len(waits) // 2], 2),
            "p99": round(waits[len(waits) * 99 // 100], 2),
        },
        "mean_latency_s": round(fmean([r.ended_s - r.sent_s for r in served] or [0]), 2),
        "mean_queue_s": round(fmean([r.queue_s for r in served] or [0]), 2),
        "unfinished": len(sent) - len(served) - len(failures),
        "failed": len(failures),
        "first_failure": failures[0] if failures else None,
    }


class Client:
    def __init__(self, url: str, scale: Scale, duration_s: float) -> None:
        self.address, self.scale, self.duration_s = urlsplit(url).netloc, scale, duration_s
        self.records: list[Record] = []
        self.lateness_s: list[float] = []
        self.idle: list[tuple[float, http.client.HTTPConnection]] = []
        self.start = time.monotonic()

    def now_s(self) -> float:
        return (time.monotonic() - self.start) * self.scale.speed

    def wait_until(self, moment_s: float) -> bool:
        """Returns false if the run is over by then."""
        if moment_s >= self.duration_s:
            return False
        time.sleep(max(moment_s - self.now_s(), 0) / self.scale.speed)
        self.lateness_s.append(self.now_s() - moment_s)
        return True

    def connection(self) -> http.client.HTTPConnection:
        try:
            since, connection = self.idle.pop()
        except IndexError:
            return http.client.HTTPConnection(self.address)
        if time.monotonic() - since > MAX_IDLE_S:
            connection.close()  # It connects again when it is next used.
        return connection

    def send(self, turn: Turn, session_id: int) -> Record:
        prompt, prompt_tokens = prompt_of(turn, self.scale.prompts)
        output_tokens = max(round(turn.output_tokens / self.scale.replies), 1)
        body = {"model": "m", "prompt": prompt, "max_tokens": output_tokens, "ignore_eos": True, "stream": True}
        body["stream_options"] = {"include_usage": True}
        # Coding agents name their session, and some of the peers' policies need that. kvatlas does not read it.
        headers = {"Content-Type": "application/json", "x-session-id": f"session-{session_id}"}
        self.records.append(record := Record(self.now_s()))
        connection = self.connection()
        try:
            connection.request("POST", "/v1/completions", json.dumps(body).encode(), headers)
            usage = self.read(connection.getresponse(), record)
            if (usage["prompt_tokens"], usage["completion_tokens"]) != (prompt_tokens, output_tokens):
                raise ValueError(f"{prompt_tokens} and {output_tokens} tokens were asked for, but the usage is {usage}")
            record.prompt_tokens = prompt_tokens
            record.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
        except (OSError, ValueError, KeyError, http.client.HTTPException) as error:
            record.failure = f"{type(error).__name__}: {error}"
            connection.close()
        record.ended_s = self.now_s()
        self.idle.append((time.monotonic(), connection))
        return record

    def read(self, reply: http.client.HTTPResponse, record: Record) -> Any:
        """Reads a stream to its end, and returns its usage."""
        if reply.status != 200:
            raise ValueError(f"status {reply.status}: {reply.read(200)!r}")
        record.queue_s = float(reply.getheader("x-kvatlas-queue-ms", 0)) / 1000 * self.scale.speed
        # A router may send comments while the stream is silent, and those are no token.
        while (line := reply.readline()) and not line.startswith(b"data:"):
            pass
        record.first_token_s = self.now_s()
        events = [each[5:].strip() for each in (line + reply.read()).splitlines() if each.startswith(b"data:")]
        if len(events) < 3 or events[-1] != b"[DONE]":
            raise ValueError(f"the stream ended with {events[-2:]}")
        return json.loads(events[-2])["usage"]

    def converse(self, session_id: int, session: Session) -> None:
        for index, turn in enumerate(session):
            if index > 0 and not self.wait_until(self.now_s() + turn.pause_s):
                self.wait_until_the_end()
                return
            self.send(turn, session_id)

    def wait_until_the_end(self) -> None:
        time.sleep(max(self.duration_s - self.now_s(), 0) / self.scale.speed)


def play(url: str, sessions: list[Session], at_once: int | None, scale: Scale, duration_s: float) -> dict[str, Any]:
    """Keeps `at_once` sessions running, or with None starts each at its own time.

    The turns that are unfinished at the end are left to fail when the caller stops the router.
    """
    supply, supply_lock = enumerate(endless(sessions)), threading.Lock()
    client = Client(url, scale, duration_s)

    def one_after_another() -> None:
        while client.now_s() < duration_s:
            with supply_lock:
                session_id, session = next(supply)
            client.converse(session_id, session)

    def start_at(moment_s: float, action: Callable[..., None], *arguments: object) -> None:
        if client.wait_until(moment_s):
            threading.Thread(target=action, args=arguments, daemon=True).start()

    if at_once is None:
        for session_id, session in enumerate(sorted(sessions, key=lambda session: session[0].pause_s)):
            start_at(session[0].pause_s, client.converse, session_id, session)
    else:
        for index in range(at_once):
            start_at(RAMP_UP_S * index / at_once, one_after_another)
    client.wait_until_the_end()
    return summarize(client.records[:], duration_s) | {"client_late_s": round(fmean(client.lateness_s[:] or [0]), 3)}
