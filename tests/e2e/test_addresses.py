"""Addresses and names in the forms that deployments produce."""

import socket
from dataclasses import astuple

import pytest
from certificates import certify
from fake_engine import A, start_relay, stored
from harness import KVATLAS, NATS_SERVER, eventually, free_port, kvatlas
from service_api import complete, scores, select, workers


@pytest.fixture
def on_ipv6(stage):
    """on_ipv6(command) starts a server that listens at ::1 only. `command` is a function of the port."""
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    return lambda command, **options: stage.start(*command(port := free_port()), port=port, host="::1", **options)


def mock_engine(port):
    return KVATLAS, "mock-engine", "--listen", f"[::1]:{port}", "--worker", "w", "--model", "m", "--no-delay"


@pytest.mark.parametrize("host", ["[::1]", "::1"])
def test_a_whole_fleet_works_over_ipv6_with_or_without_brackets(stage, engines, on_ipv6, host):
    def spelled(url):
        return url.replace("[::1]", host)

    broker = on_ipv6(lambda port: (NATS_SERVER, "-a", "::1", "-p", port), scheme="nats")
    broker.url = spelled(broker.url)
    server, direct, relayed = on_ipv6(mock_engine), engines(host="[::1]"), engines(host="[::1]")
    direct.send(stored([1], A))
    listed = spelled(f"direct={server.url}+{direct.endpoint}+{direct.replay_endpoint}")
    flags = ("--nats", broker.url, "--model", "m", "--workers", listed)
    service = on_ipv6(lambda port: (KVATLAS, "serve", "--listen", f"[::1]:{port}", *flags))
    start_relay(stage, broker, relayed, "--url", spelled(server.url), worker="relayed")
    for engine in (direct, relayed):
        engine.await_subscriber().send(stored([1], A))
    eventually(lambda: scores(service, A) == {"direct": 4, "relayed": 4})
    assert {worker["url"] for worker in workers(service).values()} == {select(service, A)["endpoint"]} == {server.url}
    complete(service, "hello")
    assert "relayed" in kvatlas("status", "--url", spelled(service.url)).stdout


def test_a_brokers_certificate_may_be_for_its_ipv6_address(stage, on_ipv6, tmp_path):
    cert, key = astuple(certify(tmp_path, "broker", "IP:::1"))
    tls = ("--tls", "--tlscert", cert, "--tlskey", key)
    broker = on_ipv6(lambda port: (NATS_SERVER, "-a", "::1", "-p", port, *tls), scheme="tls")
    service = stage.serve("--nats", broker.url, "--nats-tls-ca-file", cert)
    eventually(lambda: service.get("/status").json["brokers"][0]["connected"])


def test_a_workers_id_and_a_password_may_hold_quotes_and_backslashes(stage):
    odd = 'a"b\\c'
    broker, login = stage.nats("--user", "me", "--pass", odd), {"KVATLAS_NATS_USER": "me", "KVATLAS_NATS_PASSWORD": odd}
    service = stage.serve("--nats", broker.url, env=login)
    complete(stage.mock_engine(odd, "--nats", broker.url, "--no-delay", env=login), [1] * 17)
    eventually(lambda: scores(service, [1] * 16) == {odd: 16})
