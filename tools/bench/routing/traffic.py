"""The traffic of the routing benchmark: sessions that are read from a trace or generated, and their prompts as text."""

import functools
import gzip
import hashlib
import itertools
import json
import math
import random
import subprocess
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

ID_TOKENS = 512
# With its space, each word has four bytes, which is what routers without a tokenizer take a token to be.
WORDS = [" " + "".join(letters) for letters in itertools.product("bdfgklmn", "aeio", "prstvwxz")]


@dataclass(frozen=True)
class Turn:
    pause_s: float  # A session's first turn counts it from the start of the run, and any other from the last reply.
    input_tokens: int
    output_tokens: int
    ids: tuple[object, ...]  # Each stands for ID_TOKENS tokens of the prompt, and equal ids mean equal prefixes.


Session = list[Turn]


def read_sessions(path: Path) -> list[Session]:
    """Reads a Mooncake-format trace. A line with a `delay` continues the session with its `session_id`."""
    data = subprocess.check_output(["zstd", "-dcq", "--", path]) if path.suffix == ".zst" else path.read_bytes()
    sessions: list[Session] = []
    latest: dict[object, Session] = {}
    for number, text in enumerate((gzip.decompress(data) if path.suffix == ".gz" else data).splitlines(), 1):
        if not text.strip():
            continue
        try:
            line = json.loads(text)
            continues = "delay" in line and line["session_id"] in latest
            pause_s = (line["delay"] if continues else line.get("timestamp", 0)) / 1000
            turn = Turn(pause_s, int(line["input_length"]), int(line["output_length"]), tuple(line["hash_ids"]))
            if not 0 < turn.input_tokens <= len(turn.ids) * ID_TOKENS < turn.input_tokens + 2 * ID_TOKENS:
                raise ValueError(f"it needs one hash id for each {ID_TOKENS} input tokens")
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"{path}: line {number} is not a Mooncake-format request: {cause}") from None
        if not continues:
            sessions.append([])
            latest[line.get("session_id")] = sessions[-1]
        latest[line.get("session_id")].append(turn)
    if not sessions:
        raise ValueError(f"{path} holds no requests")
    origin_s = min(session[0].pause_s for session in sessions)
    return [[replace(first, pause_s=first.pause_s - origin_s), *later] for first, *later in sessions]


@dataclass(frozen=True)
class Shape:
    """Made-up conversations. Each figure but the first two is a mean."""

    system_tokens: int
    context_tokens: int
    first_turn_tokens: int
    later_turn_tokens: int
    output_tokens: int
    turns: float
    pause_s: float


AGENTS = Shape(8192, 262_144, first_turn_tokens=70_000, later_turn_tokens=800, output_tokens=400, turns=60, pause_s=45)
CHATS = Shape(1024, 131_072, first_turn_tokens=10_000, later_turn_tokens=500, output_tokens=300, turns=2, pause_s=120)


def conversation(shape: Shape, dice: random.Random, start_s: float) -> Session:
    def around(mean: float, sigma: float = 0.8) -> float:
        return dice.lognormvariate(math.log(mean) - sigma**2 / 2, sigma)

    ids: list[object] = list(range(shape.system_tokens // ID_TOKENS))
    length = min(shape.system_tokens + math.ceil(around(shape.first_turn_tokens)), shape.context_tokens)
    turns: Session = []
    while not turns or (length <= shape.context_tokens and dice.random() > 1 / shape.turns):
        ids += (dice.getrandbits(62) for _ in range(math.ceil(length / ID_TOKENS) - len(ids)))
        output = math.ceil(around(shape.output_tokens))
        turns.append(Turn(around(shape.pause_s, sigma=1.3) if turns else start_s, length, output, tuple(ids)))
        del ids[length // ID_TOKENS :]  # As in a recorded trace, a partial block has an id of its own.
        length += output + math.ceil(around(shape.later_turn_tokens))
    return turns


def generate_agents() -> list[Session]:
    dice = random.Random(1)
    return [conversation(AGENTS, dice, 0) for _ in range(400)]


def generate_chats(workers: int, duration_s: float) -> list[Session]:
    dice = random.Random(1)
    starts = itertools.accumulate(dice.expovariate(0.25 * workers) for _ in itertools.count())
    return [conversation(CHATS, dice, start_s) for start_s in itertools.takewhile(lambda s: s < duration_s, starts)]


def endless(sessions: list[Session]) -> Iterator[Session]:
    """Yields the sessions again and again. In each later lap they are new conversations under the same prefixes."""
    uses = Counter(each for session in sessions for each in set().union(*(turn.ids for turn in session)))

    def renamed(turn: Turn, lap: int) -> Turn:
        return replace(turn, ids=tuple(each if uses[each] > 1 else (lap, each) for each in turn.ids))

    later = ([renamed(turn, lap) for turn in session] for lap in itertools.count(1) for session in sessions)
    return itertools.chain(sessions, later)


@functools.lru_cache(maxsize=1 << 17)
def words_of(block: object, count: int) -> str:
    return "".join(WORDS[byte] for byte in hashlib.shake_128(repr(block).encode()).digest(count))


def prompt_of(turn: Turn, shrink: int) -> tuple[str, int]:
    """Returns the turn's prompt with one word for every `shrink` tokens, and the number of its words."""
    count = math.ceil(turn.input_tokens / shrink)
    return "".join([words_of(block, ID_TOKENS // shrink) for block in turn.ids])[: count * len(WORDS[0])], count
