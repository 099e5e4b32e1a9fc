"""The image, run with the restrictions that the chart sets. The check has a network namespace to itself."""

import contextlib
import subprocess
from pathlib import Path

import grpc
import pytest
from certificates import certify
from fake_gateway import Call
from harness import eventually

PODMAN = ["podman", "--runtime=runc", "--cgroup-manager=cgroupfs", "--events-backend=none"]
RESTRICTED = ["--read-only", "--read-only-tmpfs=false", "--cap-drop=ALL", "--security-opt=no-new-privileges"]
# By default podman asks for higher limits than the check itself may have.
LIMITS = ["--ulimit=nofile=4096", "--ulimit=nproc=4096"]
RUN = [*PODMAN, "run", "--rm", "--network=host", *LIMITS, *RESTRICTED]
IMAGE = "localhost/kvatlas"
TOKEN = {"Authorization": "Bearer secret"}


@pytest.fixture(autouse=True)
def no_containers_left():
    yield
    subprocess.run([*PODMAN, "rm", "--all", "--force", "--time=0"], check=True)


def output_of(*words):
    return subprocess.run(list(map(str, words)), capture_output=True, text=True, timeout=120)


def test_without_a_token_it_refuses_to_serve():
    result = output_of(*RUN, IMAGE)
    assert result.returncode == 2 and "KVATLAS_TOKEN" in result.stderr


def test_it_has_no_compiler_and_no_root():
    result = output_of(*RUN, "--entrypoint=sh", IMAGE, "-c", "id -u; command -v g++ cmake; touch /tmp/a")
    assert result.stdout == "10001\n" and "Read-only" in result.stderr


def test_its_default_command_routes_a_chat_and_stops_on_sigterm(stage):
    engine = stage.start(*RUN, IMAGE, "mock-engine", "--listen=127.0.0.1:8000", "--worker=w", "--model=m", port=8000)
    variables = {"KVATLAS_TOKEN": "secret", "KVATLAS_MODEL": "m", "KVATLAS_WORKERS": f"w={engine.url}"}
    router = stage.start(
        *RUN, "--name=router", *(f"--env={name}" for name in variables), IMAGE, env=variables, port=8090
    )
    chat = {"model": "m", "messages": [{"role": "user", "content": "word " * 100}], "max_tokens": 1}
    replies = [router.post("/v1/chat/completions", chat) for _ in range(2)]
    assert replies[1].json["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
    assert router.get("/workers", headers=TOKEN).json[0]["healthy"]
    assert router.stop() == 0


def test_it_serves_tls_and_picks_endpoints(stage, tmp_path):
    identity = certify(tmp_path, "router")
    for path in (tmp_path, identity.key):
        path.chmod(0o755)
    stage.start(*RUN, IMAGE, "mock-engine", "--listen=127.0.0.1:8000", "--worker=w", "--model=m", port=8000)
    flags = ["--picker-listen=127.0.0.1:9002", "--model=m", "--workers=w=http://127.0.0.1:8000"]
    flags += [word for flag in identity.flags for word in [Path("/tls", flag.name) if isinstance(flag, Path) else flag]]
    router = stage.start(*RUN, f"--volume={tmp_path}:/tls:ro", IMAGE, "serve", *flags, port=8090, tls=identity.client())
    eventually(lambda: router.get("/ready").status == 200)
    credentials = grpc.ssl_channel_credentials(identity.cert.read_bytes())
    with contextlib.closing(grpc.secure_channel("127.0.0.1:9002", credentials)) as channel:
        call = Call(channel).ask({"model": "m", "prompt": "Hello"}).pick()
        assert call.endpoints == ["127.0.0.1:8000"] and call.reply()["x-kvatlas-worker"] == "w"
