"""What the simulator's reports conclude, and when they warn."""

import json
import re

import pytest
from harness import kvatlas
from simulator import line, report_alone, sessions, simulate

QUESTIONS = ["Which policy wins?", "Would more cache help?", "How many sessions can this fleet hold?"]
# Each of two workers has room for about ten of these conversations.
AGENTS = sessions(40, turns=20, delay=20000, blocks=80, output=50)
SMALL_FLEET = "--workers", 2, "--cache-tokens", 512 * 900


def text_report(trace, *flags):
    result = kvatlas("simulate", "--trace", "-", *flags, stdin=trace)
    assert result.returncode == 0, result.stderr
    return result.stdout


def answers(trace, *flags):
    """The answers with which the text opens, by question."""
    opening = text_report(trace, *flags).split("\n\n")[0].replace("\n  ", " ")
    return dict(re.findall(r"(.*\?) (.*)", opening))


def test_the_text_opens_with_the_conclusion():
    flags = *SMALL_FLEET, "--sessions", 12, "--duration", "20m", "--policy", "round-robin,default"
    found = answers(AGENTS, *flags)
    assert list(found) == QUESTIONS
    policies = simulate("--trace", "-", *flags, stdin=AGENTS)["policies"]
    ratio = policies["default"]["requests_per_s"] / policies["round-robin"]["requests_per_s"]
    assert found[QUESTIONS[0]].startswith("default. ")
    assert f"{ratio:.2f} times the requests of the next best, round-robin" in found[QUESTIONS[0]]


def test_no_policy_wins_where_all_are_level():
    assert answers(line(0, [1]))[QUESTIONS[0]].startswith("None. All are within 2%")


def test_more_cache_is_advised_only_where_it_gains():
    def advice(count):
        found = answers(AGENTS, *SMALL_FLEET, "--sessions", count, "--duration", "20m", "--policy", "lmetric")
        return found[QUESTIONS[1]]

    assert advice(2).startswith("Not in this run.") and advice(30).startswith("Yes.")


def test_the_sessions_that_a_fleet_holds_follow_its_cache(tmp_path):
    def held(blocks, *flags):
        fleet = "--workers", 2, "--cache-tokens", 512 * blocks, "--prefill-rate", 16000, "--policy", "default"
        report = simulate("--trace", "-", *fleet, *flags, "--html", tmp_path / "page", stdin=AGENTS)
        assert [point["held"] for point in report["sessions_tried"]] == [
            point["sessions"] <= report["sessions_held"] for point in report["sessions_tried"]
        ]
        return report["sessions_held"]

    assert 16 <= held(900) <= 28 and 30 <= held(1800) <= 56
    assert held(900, "--ttft-target", "1ms", "--sweep-workers", 2) == 0


def test_plain_json_runs_no_search():
    assert not {"sessions_held", "doubled_cache"} & set(report_alone(AGENTS))


def test_a_trace_without_sessions_cannot_say_how_many_fit():
    assert answers(line(0, [1]))[QUESTIONS[2]].startswith("Unknown. That takes 10 sessions")


def test_every_heading_and_policy_is_explained():
    body, terms = text_report(AGENTS, *SMALL_FLEET, "--sessions", 4, "--duration", "10m").split("\nTerms\n")
    explained = {entry[:14].strip().lower() for entry in terms.splitlines()}
    headings = re.findall(r"^(?:Policy|Sessions)  .*", body, re.MULTILINE)
    words = {re.sub("^(mean|p99) ", "", cell.lower()) for row in headings for cell in re.split("  +", row)}
    assert len(headings) == 3 and words - explained == {"policy", "sessions", "hit", "held"}
    assert set(simulate("--trace", "-", stdin=line(0, [1]))["policies"]) < explained


def steady(count, ids, gap_ms=1000, **options):
    return "".join(line(gap_ms * n, ids(n), **({"output": 9} | options)) for n in range(count))


def reused(n):
    return [*range(20), *range(100 * n + 100, 100 * n + 104)]


@pytest.mark.parametrize(
    ("trace", "flags", "warning"),
    [
        (steady(200, reused), [], None),
        (steady(20, reused), ["--cache-tokens", 20000], "Only 20 requests finished"),
        (steady(200, reused), ["--cache-tokens", 1000000], "fills only 42.0% of the caches"),
        (steady(200, reused, output=1), [], "at most one token"),
        (steady(200, reused, gap_ms=1), [], "falls behind"),
        (steady(200, reused, gap_ms=0), [], "all its 200 requests start at once"),
        (steady(200, lambda n: [n] * 12), [], "share next to nothing"),
        (steady(400, lambda n: [0, n + 1]), [], "shows shared prefixes only in steps of 512"),
        (steady(200, reused, size=16), ["--block-size", 128, "--cache-tokens", 2048], "--block-size lets them hit"),
        (steady(200, reused), ["--sessions", 1, "--duration", "10m"], "each session is one request"),
        (sessions(40, 9, blocks=20, output=9), ["--sessions", 4], "Without --duration"),
        (
            sessions(40, 9, blocks=20, output=9),
            ["--sessions", 9, "--duration", "5m", "--cache-tokens", 150000],
            "most of this run",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 60 else "",
)
def test_a_trace_that_cannot_answer_gets_a_warning(trace, flags, warning):
    found = report_alone(trace, *flags, *([] if "--cache-tokens" in flags else ["--cache-tokens", 200000]))["warnings"]
    assert [warning in each for each in found] == ([True] if warning else []), found


def test_the_page_is_self_contained_and_keeps_a_file_name_as_text(tmp_path):
    trace, page = tmp_path / "<script>.jsonl", tmp_path / "report.html"
    trace.write_text(line(0, [1, 2]))
    result = kvatlas("simulate", "--trace", trace, "--html", page, "--ttft-target", 1)
    assert "pooled cache" in result.stdout
    html = page.read_text()
    assert html.count("<svg") == 6
    order = [*QUESTIONS, "Only 1 request finished", "<table", "Hit rate against cache size", "<dt>TTFT"]
    assert sorted(order, key=html.index) == order
    assert not re.search(r"<script|https?:|\bnan\b|\binf\b", html)


@pytest.mark.parametrize("duration", ["1ms", "2s"])
def test_reports_hold_no_stray_figures_when_some_runs_finish_nothing(tmp_path, duration):
    trace, page = line(0, [1], output=200) * 2, tmp_path / "report.html"
    flags = "--duration", duration, "--html", page, "--ttft-target", 1, "--workers", 2, "--decode-ms", 3
    text = text_report(trace, *flags)
    assert not re.search(r"\bnan\b|\binf\b", text + page.read_text())
    json.loads(text_report(trace, *flags, "--json"), parse_constant=pytest.fail)
