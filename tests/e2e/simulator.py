"""Shorthand for `kvatlas simulate`."""

import json

from harness import kvatlas


def simulate(*flags, **options):
    result = kvatlas("simulate", *flags, "--json", timeout=600, **options)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def line(timestamp, ids, output=1, rest=0, size=512, **fields):
    """A request whose ids cover `size` tokens each, less `rest`. A field that is None is left out."""
    request = {"timestamp": timestamp, "input_length": size * len(ids) - rest, "output_length": output}
    request |= {"hash_ids": list(ids)} | fields
    return json.dumps({name: value for name, value in request.items() if value is not None}) + "\n"


def report_alone(trace, *flags):
    return simulate("--trace", "-", "--workers", 1, "--policy", "default", *flags, stdin=trace)


def alone(trace, *flags):
    """The figures of one worker."""
    return report_alone(trace, *flags)["policies"]["default"]


def length_s(figures):
    """How long the run took."""
    return figures["requests"] / figures["requests_per_s"]


def sessions(count, turns, delay=10000, blocks=8, output=1):
    """In AIPerf's form. All have the same first block, and each turn adds a block."""
    return "".join(
        line(
            None if turn else 0,
            [0, *range(1000 * session + 1, 1000 * session + blocks + turn)],
            output,
            session_id=f"s{session}",
            delay=delay if turn else None,
        )
        for session in range(count)
        for turn in range(turns)
    )
