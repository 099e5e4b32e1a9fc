"""A fake engine that tokenizes chats, and templates with the habits of real ones."""

import hashlib
import json
import re
import zlib

from chats import has_tokens
from streams import metric

CHAT, RENDER = "/v1/chat/completions", "/v1/chat/completions/render"
IMAGE_TOKENS = 11


def encode(prompt):
    """As in a real vocabulary, punctuation and white space join up across the ends of messages."""
    pieces = re.findall(r"<\|\w+\|>| ?\w+|[^\s\w<]+\n*|\s+|.", prompt)
    return [zlib.crc32(piece.encode()) % 100_000 for piece in pieces]


def content_of(message):
    parts = message["content"]
    if isinstance(parts, str):
        return parts
    return "".join(part.get("text", "<|image|>" * IMAGE_TOKENS) for part in parts)


def turn(message, thought=""):
    calls = "".join(f"<|call|>{json.dumps(call['function'])}" for call in message.get("tool_calls", []))
    return f"<|start|>{message['role']}\n{thought}{content_of(message)}{calls}<|end|>\n"


def last_user(messages):
    return max(n for n, message in enumerate(messages) if message["role"] == "user")


def plain(messages, functions):
    schemas = f"<|tools|>{json.dumps(functions)}<|end|>\n" if functions else ""
    return schemas + "".join(map(turn, messages)) + "<|start|>assistant\n"


def forgets_reasoning(messages, functions):
    """Like Qwen's: each turn of the assistant since the user's last has a thought, if only an empty one."""
    since = last_user(messages)
    thinks = [n > since and message["role"] == "assistant" for n, message in enumerate(messages)]
    thoughts = [f"<|think|>{message.get('reasoning', '')}<|done|>" for message in messages]
    rendered = (turn(message, thoughts[n] * thinks[n]) for n, message in enumerate(messages))
    return plain([], functions)[:-19] + "".join(rendered) + "<|start|>assistant\n<|think|>"


def marks_the_first_call(messages, functions):
    """Like DeepSeek's."""
    return plain(messages, functions).replace("<|call|>", "<|calls|><|call|>", 1)


def trims_earlier_turns(messages, functions):
    """Like Nemotron's: what the assistant said before the user's last message loses its white space."""
    earlier = [each | {"content": each["content"].strip()} for each in messages[: last_user(messages)]]
    mixed = [new if new["role"] == "assistant" else old for new, old in zip(earlier, messages, strict=False)]
    return plain(mixed + messages[len(mixed) :], functions)


def moves_the_system_prompt(messages, functions):
    """Like Mistral's: it stands before the user's last message."""
    at = last_user(messages)
    return plain([*messages[1:at], messages[0], *messages[at:]], functions)


def numbers_its_turns(messages, functions):
    """No short chat can stand in for a long one, and nothing at the prompt's end shows it."""
    return plain([each | {"role": f"{each['role']} {n}"} for n, each in enumerate(messages)], functions)


def has_a_date(messages, functions):
    return "<|start|>Today is a new day<|end|>\n" + plain(messages, functions)


class Engine:
    """Tokenizes as vLLM does, with a template that a test may replace. It counts what it tokenizes for the router."""

    def __init__(self, template=plain, renders=False):
        self.template, self.tokenized = template, []
        self.routes = {"/tokenize": self.tokenize, CHAT: self.complete, RENDER: self.render if renders else self.refuse}

    def tokens(self, body, is_chat=True):
        messages = body["messages"]
        if is_chat:
            messages = [each | {"reasoning": each.get("reasoning_content", "")} for each in messages]
        functions = None if is_chat and body.get("tool_choice") == "none" else body.get("tools")
        return encode(self.template(messages, functions))

    def features(self, body):
        parts = [part for each in body["messages"] if isinstance(each["content"], list) for part in each["content"]]
        urls = [part["image_url"]["url"] for part in parts if "image_url" in part]
        places = [at for at, token in enumerate(self.tokens(body)) if [token] == encode("<|image|>")]
        return {
            "mm_hashes": {"image": [f"content:{hashlib.sha256(url.encode()).hexdigest()}" for url in urls]},
            "mm_placeholders": {"image": [{"offset": at, "length": IMAGE_TOKENS} for at in places[::IMAGE_TOKENS]]},
        }

    def tokenize(self, handler):
        tokens = self.tokens(json.loads(handler.body), is_chat=False)
        self.tokenized.append(len(tokens))
        handler.reply(200, {"tokens": tokens})

    def render(self, handler):
        body = json.loads(handler.body)
        assert body["mm_payload"] == "none"
        self.tokenized.append(len(self.tokens(body)))
        handler.reply(200, {"token_ids": self.tokens(body), "features": self.features(body)})

    def refuse(self, handler):
        handler.reply(403, {"error": {"message": "Restart vllm serve with --enable-scale-out to enable them."}})

    def complete(self, handler):
        handler.reply(200, {"usage": {"prompt_tokens": len(self.tokens(json.loads(handler.body)))}})

    def cost_of(self, router, body, **fields):
        """Asserts that the router has the right tokens, and returns the share of them that it took from the engine."""
        tokens, known = self.tokens(body), count(router, "remembered_tokens")
        assert has_tokens(router, body, tokens, **fields)
        return 1 - (count(router, "remembered_tokens") - known) / len(tokens)


def count(router, name):
    return metric(router, f"kvatlas_tokenizer_{name}_total")
