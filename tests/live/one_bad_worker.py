"""Makes one of eight busy workers fail, and prints how many requests failed and when status named it."""

import signal
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path

from fake_worker import FakeWorker, register
from harness import Stage, eventually
from test_proxy_failures import COMPLETIONS, FAULTS, in_service, prompt

REQUESTS_A_SECOND = 50
FAULT_SECONDS = 10
SIGNALS = {"crash": signal.SIGKILL, "freeze": signal.SIGSTOP}
REPLIES = FAULTS | {"hang behind a passing check": lambda h: h.wait_for_hang_up()}


def succeeds(router, n):
    reply = router.post(COMPLETIONS, prompt(n, max_tokens=4), timeout=120)
    return reply.status == 200 and b'"error"' not in reply.body


def is_named(router):
    problems = router.get("/status").json["problems"]
    return any(p.get("worker_id") == "bad" and p["code"] in {"unhealthy", "ejected", "stalled"} for p in problems)


def measure(stage, fault):
    router = stage.serve()
    for n in range(7):
        register(router, f"good{n}", stage.mock_engine(f"good{n}").url)
    bad = stage.mock_engine("bad") if fault in SIGNALS else FakeWorker({})
    register(router, "bad", bad.url)
    assert all(succeeds(router, n) for n in range(16))
    if fault in SIGNALS:
        bad.signal(SIGNALS[fault])
    else:
        bad.routes[COMPLETIONS] = REPLIES[fault]

    start, named, results = time.monotonic(), float("inf"), []
    with ThreadPoolExecutor(256) as clients:
        for n in range(FAULT_SECONDS * REQUESTS_A_SECOND):
            time.sleep(max(0, start + n / REQUESTS_A_SECOND - time.monotonic()))
            results.append(clients.submit(succeeds, router, 100 + n))
            if n % 5 == 0 and named == float("inf") and is_named(router):
                named = time.monotonic() - start

    if fault == "crash":
        bad.start()
    elif fault == "freeze":
        bad.signal(signal.SIGCONT)
    else:
        del bad.routes[COMPLETIONS]
    eventually(lambda: "bad" in in_service(router), timeout=90)
    return sum(not result.result() for result in results) / len(results), named


def main():
    misses = 0
    for fault in sys.argv[1:] or [*SIGNALS, *REPLIES]:
        with tempfile.TemporaryDirectory() as folder:
            stage = Stage(Path(folder))
            try:
                failed, named = measure(stage, fault)
            finally:
                with redirect_stdout(None):
                    stage.close()
        print(f"{fault:30} {failed:5.1%} failed, named after {named:.1f} s", flush=True)
        misses += failed >= 0.03 or named > 5
    return int(misses > 0)


if __name__ == "__main__":
    sys.exit(main())
