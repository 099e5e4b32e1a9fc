"""The loop of a script that runs an engine's own cache classes: a request a line in, a reply a line out."""

import json
import os
import sys

# Engines log to standard output.
REPLIES = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)


def serve(version, handle, take_batch, publisher):
    batches = 0

    def reply(**fields):
        nonlocal batches
        if (batch := take_batch()).events:
            publisher.publish(batch)
            batches += 1
        print(json.dumps({"batches": batches, **fields}), file=REPLIES, flush=True)

    reply(version=version)
    for line in sys.stdin:
        reply(cached_tokens=handle(json.loads(line)))
    publisher.shutdown()
