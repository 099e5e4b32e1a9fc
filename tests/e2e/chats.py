"""Chats as people and agents hold them, and a way to learn which tokens the router takes a chat to have."""

import functools
import json
import random

from harness import ROOT
from service_api import reserve


@functools.cache
def corpus():
    """Prose and code."""
    paths = [*sorted((ROOT / "docs").glob("*.md")), *sorted((ROOT / "indexer/src").glob("*.cpp"))]
    return "\n".join(path.read_text() for path in paths).replace("think>", "") * 3


def text(rng, size):
    """It starts and ends anywhere, as in white space or punctuation."""
    start = rng.randrange(len(corpus()) - size)
    return corpus()[start : start + size]


def tools(rng, count, size=400):
    schema = {"type": "object", "properties": {"file": {"type": "string", "description": "Its path"}}}
    return [
        {"type": "function", "function": {"name": f"tool{n}", "description": text(rng, size), "parameters": schema}}
        for n in range(count)
    ]


def turns(rng, system, count=40, size=600, reasoning=False, calls=0):
    """Yields the messages of each request. With `calls`, most of the assistant's turns call up to that many tools."""
    messages = [{"role": "system", "content": system}, {"role": "user", "content": text(rng, size)}]
    for _ in range(count):
        yield list(messages)
        reply = {"role": "assistant", "content": text(rng, rng.randint(size // 4, size))}
        if reasoning and rng.random() < 0.8:
            reply["reasoning_content"] = text(rng, size // 2)
        messages.append(reply)
        if not calls or rng.random() < 0.25:
            messages.append({"role": "user", "content": text(rng, rng.randint(size // 8, size))})
            continue
        reply["content"] = rng.choice(["", reply["content"]])
        reply["tool_calls"] = []
        for _ in range(rng.randint(1, calls)):
            name, call_id = f"tool{rng.randrange(2)}", f"{rng.getrandbits(36):09x}"
            function = {"name": name, "arguments": json.dumps({"file": text(rng, 20)})}
            reply["tool_calls"].append({"id": call_id, "type": "function", "function": function})
            messages.append({"role": "tool", "tool_call_id": call_id, "name": name, "content": text(rng, size)})


def as_anthropic(messages, functions=()):
    """The same chat as Claude Code sends it: with a new billing header, and a cache mark on its last message."""
    converted = []
    for message in messages[1:]:
        if message["role"] == "tool":
            if converted[-1]["role"] != "user":
                converted.append({"role": "user", "content": []})
            result = {"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": message["content"]}
            converted[-1]["content"].append(result)
        elif message["role"] == "assistant":
            blocks = []
            if "reasoning_content" in message:
                blocks.append({"type": "thinking", "thinking": message["reasoning_content"], "signature": "s"})
            if message["content"]:
                blocks.append({"type": "text", "text": message["content"]})
            for call in message.get("tool_calls", []):
                name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
                blocks.append({"type": "tool_use", "id": call["id"], "name": name, "input": arguments})
            converted.append({"role": "assistant", "content": blocks})
        else:
            converted.append(dict(message))
    last = converted[-1]
    if isinstance(last["content"], str):
        last["content"] = [{"type": "text", "text": last["content"]}]
    last["content"][-1]["cache_control"] = {"type": "ephemeral"}
    header = f"x-anthropic-billing-header: cc_version=2; cch={random.getrandbits(20):05x};"
    system = [{"type": "text", "text": words} for words in (header, messages[0]["content"])]
    body = {"system": system, "messages": converted, "max_tokens": 1}
    schemas = [tool["function"] for tool in functions]
    schemas = [{"name": f["name"], "description": f["description"], "input_schema": f["parameters"]} for f in schemas]
    return body | ({"tools": schemas} if schemas else {})


def as_responses(messages, functions=()):
    items = []
    for place, message in enumerate(messages[1:]):
        if message["role"] == "tool":
            items.append({"type": "function_call_output", "call_id": message["tool_call_id"]})
            items[-1]["output"] = message["content"]
            continue
        if "reasoning_content" in message:
            thought = {"type": "reasoning_text", "text": message["reasoning_content"]}
            items.append({"type": "reasoning", "id": f"rs_{place}", "summary": [], "content": [thought]})
        if message["content"]:
            items.append({"role": message["role"], "content": message["content"]})
        for call in message.get("tool_calls", []):
            items.append({"type": "function_call", "call_id": call["id"], **call["function"]})
    body = {"instructions": messages[0]["content"], "max_output_tokens": 1, "store": False}
    body["input"] = items if len(items) > 1 else items[0]["content"]
    return body | ({"tools": [{"type": "function", **tool["function"]} for tool in functions]} if functions else {})


def as_chat(messages, functions=()):
    return {"messages": messages, "max_tokens": 1} | ({"tools": functions} if functions else {})


APIS = {"/v1/chat/completions": as_chat, "/v1/messages": as_anthropic, "/v1/responses": as_responses}


def hit_of(reply):
    """The prompt's length and its hit, as the engine reports them in any of the three APIs."""
    usage = reply.json["usage"]
    if "prompt_tokens" in usage:
        return usage["prompt_tokens"], (usage["prompt_tokens_details"] or {}).get("cached_tokens", 0)
    if "input_tokens_details" in usage:
        return usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]
    hit, created = (usage.get(f"cache_{what}_input_tokens") or 0 for what in ("read", "creation"))
    return usage["input_tokens"] + hit + created, hit


def has_tokens(router, body, tokens, **fields):
    """Whether the router hashes an OpenAI body as it does these tokens. Blocks of one token leave none out."""
    of_body = router.post("/select_and_reserve", {"model_name": "m", "request": body} | fields)
    assert of_body.status == 200, of_body.body
    return of_body.json["sequence_hashes"] == reserve(router, tokens, **fields)["sequence_hashes"]
