"""Sends each request to the mock worker that it names. Runs in a Python that has Dynamo."""

import asyncio
import json
import sys
from importlib.metadata import version

from driver import REPLIES
from dynamo.runtime import DistributedRuntime


async def main():
    runtime = DistributedRuntime(asyncio.get_running_loop(), "file", "tcp")
    client = await runtime.endpoint("dynamo.backend.generate").client()
    while len(workers := await client.wait_for_instances()) < int(sys.argv[1]):
        await asyncio.sleep(0.1)
    print(json.dumps({"version": version("ai-dynamo"), "workers": workers}), file=REPLIES, flush=True)
    while line := await asyncio.to_thread(sys.stdin.readline):
        given = json.loads(line)
        body = {"model": "m", "token_ids": given["token_ids"], "stop_conditions": {"max_tokens": 1}}
        body |= {"sampling_options": {}, "output_options": {}, "eos_token_ids": [], "annotations": []}
        chunks = [chunk.data() async for chunk in await client.direct(body, given["worker"])]
        print(json.dumps(chunks[-1]["completion_usage"]["prompt_tokens_details"]), file=REPLIES, flush=True)


asyncio.run(main())
