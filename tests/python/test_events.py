import kvatlas
import pytest
from harness import eventually, free_port
from kvatlas import Tier

PROMPT = range(12)


def scores(index, tokens=PROMPT, **scope):
    return [(match.worker, match.device, match.host, match.disk) for match in index.match("m", tokens, **scope)]


def test_an_index_scores_the_sources_that_it_is_fed_longest_first():
    index = kvatlas.Index()
    short, long = (index.add_source("m", worker, block_size=4) for worker in ("short", "long"))
    names = short.stored_tokens(PROMPT)
    long.stored_tokens(PROMPT[4:], parent=long.stored_tokens(PROMPT[:4])[0])
    assert names == kvatlas.sequence_hashes(PROMPT, 4)

    short.stored_by_name(names[1:2], tier=Tier.HOST)
    short.removed(names[1:])
    assert scores(index) == [("long", 12, 12, 12), ("short", 4, 8, 8)]
    assert index.match_hashes("m", kvatlas.local_hashes(PROMPT, 4))[1].host == 8
    assert scores(index, lora_name="other") == index.match("other", PROMPT) == []

    short.cleared()
    assert index.remove_source("m", "long") and not index.remove_source("m", "long")
    assert scores(index) == []


def test_an_engines_own_names_may_be_signed_or_unsigned():
    index = kvatlas.Index()
    source = index.add_source("m", "w", block_size=4)
    first, *rest = kvatlas.local_hashes(PROMPT, 4)
    source.stored([-1], [first])
    source.stored([5, -6], rest, parent=2**64 - 1)
    source.removed([2**64 - 6])
    assert scores(index) == [("w", 8, 8, 8)]
    with pytest.raises(ValueError, match="fit in 64 bits"):
        source.removed([2**64])
    with pytest.raises(ValueError, match="1 names for 2 local hashes"):
        source.stored([1], rest)


def test_a_publisher_reaches_the_router_and_a_python_index_that_starts_late(stage):
    nats = stage.nats()
    router = stage.serve("--nats", nats.url)
    with kvatlas.Publisher(nats.url, model="m", worker="w", block_size=4, url="http://127.0.0.1:1") as publisher:
        publisher.removed(publisher.stored_tokens(PROMPT)[2:])
        assert publisher.flush(60)
        assert publisher.stats().blocks == 2
        query = {"model_name": "m", "token_ids": list(PROMPT)}
        eventually(lambda: router.post("/query", query).json.get("scores") == {"w": {"0": 8}})

        index = kvatlas.Index(kvatlas.NatsOptions(nats.url))
        eventually(lambda: index.ready and scores(index) == [("w", 8, 8, 8)])
        eventually(lambda: index.match("m", PROMPT)[0].state == "exact")
        assert index.match("m", PROMPT)[0].url == "http://127.0.0.1:1"
    eventually(lambda: not scores(index))
    with pytest.raises(ValueError, match="closed"):
        publisher.cleared()


def test_a_publishers_rates_and_resume_points_reach_the_router(stage):
    nats = stage.nats()
    with kvatlas.Publisher(nats.url, model="m", worker="w", block_size=4, needs_resume_points=True) as publisher:
        names = publisher.stored_tokens(PROMPT)
        points = [publisher.stored_resume_point(name) for name in names[:2]]
        publisher.set_rates(prefill=8000, disk=2.5e4)
        router, index = stage.serve("--nats", nats.url), kvatlas.Index(nats.url)
        eventually(lambda: scores(index) == [("w", 8, 8, 8)] and index.match("m", PROMPT)[0].state == "exact")
        publisher.removed(points[1:])
        eventually(lambda: scores(index) == [("w", 4, 4, 4)])

        def rank():
            return next((worker["ranks"][0] for worker in router.get("/workers").json), {})

        eventually(lambda: rank().get("tokens_per_s") == {"prefill": 8000, "cpu": 0, "disk": 25000})
        eventually(lambda: (rank()["blocks"]["gpu"], rank()["resume_points"], rank()["state"]) == (3, 1, "exact"))
        for bad in (-1, float("nan"), float("inf")):
            with pytest.raises(ValueError, match="the host rate"):
                publisher.set_rates(host=bad)


def test_a_publisher_takes_its_settings_from_the_environment_and_needs_no_broker(monkeypatch):
    with pytest.raises(ValueError, match="model"):
        kvatlas.Publisher(f"nats://127.0.0.1:{free_port()}", block_size=4)
    monkeypatch.setenv("KVATLAS_NATS", f"nats://127.0.0.1:{free_port()}")
    monkeypatch.setenv("KVATLAS_MODEL", "m")
    with kvatlas.Publisher(block_size=4) as publisher:
        assert len(publisher.stored_tokens(PROMPT)) == 3
        assert not publisher.flush(0.01)
        assert not publisher.stats().connected
