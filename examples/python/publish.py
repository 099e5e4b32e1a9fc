"""An engine announces its blocks on NATS, and a router written in Python finds them.

usage: python publish.py NATS_URL
"""

import sys
import time

import kvatlas


def main(nats: str) -> None:
    prompt = range(64)

    # In the engine:
    publisher = kvatlas.Publisher(nats, model="toy", worker="worker-1", block_size=16)
    names = publisher.stored_tokens(prompt)
    publisher.removed(names[-1:])
    if not publisher.flush():
        sys.exit(f"no broker answers at {nats}; start one with: nats-server -a 127.0.0.1")

    # In the router, which may start before or after the engine:
    index = kvatlas.Index(nats)
    while not (matches := index.match("toy", prompt)):
        time.sleep(0.05)
    print(matches)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
