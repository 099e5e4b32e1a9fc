"""How the service reads bodies: the model in each form that an engine takes, and the cost of a large body."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from harness import eventually, sanitizer

COMPLETIONS, EMBEDDINGS, AUDIO = "/v1/completions", "/v1/embeddings", "/v1/audio/transcriptions"
JSON, URL_ENCODED = "application/json", "application/x-www-form-urlencoded"
MULTIPART = "multipart/form-data; boundary=b"
MIB = 1 << 20


def multipart(*parts):
    """Each part is the parameters of its Content-Disposition, and its content."""
    text = "".join(f"--b\r\nContent-Disposition: form-data; {names}\r\n\r\n{content}\r\n" for names, content in parts)
    return (text + "--b--\r\n").encode()


DECOY = 'Content-Disposition: form-data; name="model"\r\n\r\na\r\n--bb'
NAMES_Z = [
    (COMPLETIONS, JSON, b'{"m\\u006fdel": "\\u007a"}'),
    (COMPLETIONS, JSON, b'{"model": "a", "x": {"model": "a"}, "model": "z", "y": [NaN, -Infinity, "\\ud800"]}'),
    (EMBEDDINGS, "Application/JSON", b' \r\n{"model": "z"}'),
    (EMBEDDINGS, "text/plain", b'\xef\xbb\xbf {"model": "z"}'),
    (EMBEDDINGS, MULTIPART, b'{"model": "z"}'),
    (EMBEDDINGS, URL_ENCODED, b'{"model": "z"}'),
    (AUDIO, MULTIPART, multipart(("name=model", "z"))),
    (AUDIO, MULTIPART, multipart(('x="; name=a"; NAME = "model"', "z"))),
    (AUDIO, MULTIPART, multipart(('name="model"', "a"), ('name="model"', "z"))),
    (AUDIO, MULTIPART, multipart(('filename="f"; name="file"', DECOY), ('name="model"', "z"), ("name=prompt", DECOY))),
    (AUDIO, 'Multipart/Form-Data; charset=utf-8; Boundary="b"', b"\r\n" + multipart(("name=model", "z"))),
    (
        AUDIO,
        MULTIPART,
        b"--b\r\nContent-Type: a/b\r\ncontent-disposition:form-data;name=model\r\n\r\nz\r\n--b--",
    ),
    (AUDIO, URL_ENCODED + "; charset=utf-8", b"model=a&x=model%3Da&m%6Fdel=%7a"),
]
UNCLEAR = [
    *((EMBEDDINGS, "text/plain", '{"model": "z"}'.encode(code)) for code in ("utf-16", "utf-16-le", "utf-32-be")),
    (AUDIO, URL_ENCODED, b'{"model": "a", "x": "&model=z&"}'),
    (AUDIO, "multipart/form-data", multipart(("name=model", "z"))),
    (AUDIO, MULTIPART, multipart(("\r\n name=model", "z"))),
    (AUDIO, MULTIPART, multipart(("name=model", "a")) + multipart(("name=model", "z"))),
    (AUDIO, MULTIPART, multipart(("name=model", "z"))[:-9]),
]


def test_a_request_reaches_its_own_models_worker_or_is_refused(stage, fake):
    router = stage.serve()
    wrong, right = fake(router, "a", model="a"), fake(router, "z", model="z")
    for path, label, body in NAMES_Z:
        assert router.post(path, body, headers={"Content-Type": label}).status == 200, body
        assert right.got(path)[-1].body == body
    for path, label, body in UNCLEAR:
        assert router.post(path, body, headers={"Content-Type": label}).status == 400, body
    assert not [request for request in wrong.received if request.method == "POST"]


def test_a_list_of_salts_is_routed_on_its_first(stage, fake):
    router = stage.serve()
    worker = fake(router)

    def cached_tokens(salt):
        body = {"model": "m", "prompt": list(range(100)), "cache_salt": salt, "lora_path": [None]}
        reply = router.post(COMPLETIONS, body)
        assert json.loads(worker.got(COMPLETIONS)[-1].body) == body
        return int(reply.headers["x-kvatlas-cached-tokens"])

    assert [cached_tokens(salt) for salt in ("a", ["a", "b"], ["b", "a"], [])] == [0, 96, 0, 0]


def dense(shape, size, unit=b"1,"):
    """Fills the list in `shape` to about `size` bytes."""
    return shape.replace(b"...", unit * (size // len(unit)) + unit.strip(b", \n"))


QUERY, COMPLETION = b'{"model_name":"m","token_ids":[...]}', b'{"model":"m","prompt":[...]}'
DENSE = [
    ("/query", QUERY, b"1,", 200),
    ("/query", QUERY, b"1,\n", 200),
    ("/query", b'{"model_name":"m","token_ids":[1],"x":[...]}', b"[1],", 200),
    ("/query_by_hash", b'{"model_name":"m","block_hashes":[...]}', b"1,", 200),
    ("/select", QUERY, b"1,", 200),
    ("/select", b'{"model_name":"m","block_hashes":[...]}', b"1,", 413),
    ("/select", b'{"request":' + COMPLETION + b"}", b"1,", 200),
    ("/select_and_reserve", QUERY, b"1,", 200),
    ("/drain", b'{"x":[...]}', b"1,", 400),
    ("/register", b'{"x":[...]}', b"1,", 400),
    (COMPLETIONS, COMPLETION, b"1,", 200),
    (COMPLETIONS, COMPLETION, b"[1],", 200),
    (EMBEDDINGS, b'{"model":"m","input":[...]}', b"1,", 200),
]


@pytest.mark.parametrize(("path", "shape", "unit", "status"), DENSE)
def test_a_dense_body_takes_under_six_times_its_size(stage, fake, path, shape, unit, status):
    router = stage.serve("--salt-header", "x-salt")
    fake(router)
    body = dense(shape, 12 * MIB, unit)
    before = router.peak_memory()
    assert router.post(path, body, headers={} if b"hashes" in shape else {"X-Salt": "s"}).status == status
    threads = [name.read_text().strip() for name in Path(f"/proc/{router.child.pid}/task").glob("*/comm")]
    assert "kvatlas-body" in threads or path == "/register", "the body was read on an event loop"
    if not sanitizer():  # A sanitizer multiplies all memory.
        assert router.peak_memory() - before < 6 * len(body)


@pytest.mark.skipif(bool(sanitizer()), reason="a sanitizer multiplies all memory")
@pytest.mark.parametrize(("path", "shape"), [("/select", QUERY), (COMPLETIONS, COMPLETION)])
def test_so_does_one_for_workers_whose_blocks_hold_one_token(stage, fake, path, shape):
    router = stage.serve()
    fake(router, block_size=1)
    body = dense(shape, 12 * MIB)
    before = router.peak_memory()
    assert router.post(path, body).status == 200
    assert router.peak_memory() - before < 6 * len(body)


def test_the_memory_for_a_large_body_counts_against_the_limit(stage, fake):
    router = stage.serve("--max-buffered-bytes", "16MiB", "--threads", 1)
    may_answer = threading.Event()
    worker = fake(router, routes={EMBEDDINGS: lambda handler: may_answer.wait(60) and handler.reply(200, {})})
    with ThreadPoolExecutor() as pool:
        held = pool.submit(router.post, EMBEDDINGS, dense(COMPLETION, 2 * MIB))
        try:
            eventually(lambda: worker.got(EMBEDDINGS))
            assert router.post("/query", dense(QUERY, 2 * MIB)).status == 503
            assert router.post(COMPLETIONS, dense(COMPLETION, 2 * MIB)).status == 503
            assert router.post(COMPLETIONS, dense(COMPLETION, 1000)).status == 200
        finally:
            may_answer.set()
        assert held.result().status == 200
    assert router.post("/query", dense(QUERY, 2 * MIB)).status == 200
    never_fits = router.post("/select", dense(QUERY, 4 * MIB))
    assert never_fits.status == 413 and b"--max-buffered-bytes" in never_fits.body
    upload = multipart(("name=file; filename=f", "x" * 8 * MIB))
    assert router.post(AUDIO, upload, headers={"Content-Type": MULTIPART}).status == 200
