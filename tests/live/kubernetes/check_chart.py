"""The chart with each of its options."""

import json
import os
import re
import shlex
import ssl
import subprocess

import grpc
import pytest
from certificates import certify
from control_plane import TOOLS
from fake_gateway import Call
from harness import KVATLAS, ROOT, eventually
from release import CHART, GATEWAYS, chat
from service_api import choosable, warnings, workers
from streams import metric, usage_of

CHAT = "/v1/chat/completions"
FLEET = {"model": "m", "vllm": {"enabled": True}, "workers": {"eventsPort": 0}}
RELAYED = {"model": "m", "vllm": {"enabled": True}, "nats": {"enabled": True}, "relays": {"enabled": True}}


def names(release, kind):
    return set(release.kubectl("get", kind, "-o", "jsonpath={.items[*].metadata.name}").stdout.split())


def check_a_hit(release):
    eventually(lambda: choosable(release) == {pod.name for pod in release.pods("vllm")})
    # The mock workers have no events here, so a hit takes a second request through the same replica.
    replies = [release.post(CHAT, chat("m", "word " * 200, 2)) for _ in range(len(release.pods("router")) + 1)]
    assert any(usage_of(reply)["prompt_tokens_details"]["cached_tokens"] for reply in replies)


def check_the_notes(release):
    """Runs the command that they give for the router's status."""
    command = shlex.split(re.search(r"exec deploy/kvatlas -- kvatlas (.*)", release.notes)[1])
    result = release.pods("router")[0].execute("router", KVATLAS, *command)
    assert result.stdout.startswith("ready"), result.stderr


def test_helm_finds_no_fault(node):
    assert "0 chart(s) failed" in node.control_plane.run("helm", "lint", "--strict", CHART).stdout


def test_by_default_there_is_one_closed_router_without_any_permission(release):
    release.install({})
    assert names(release, "deployments") == names(release, "networkpolicies") == {"kvatlas"}
    assert not names(release, "roles") and release.pods("router")[0].account_token is None
    for path in ("/status", "/metrics", "/workers", "/v1/models"):
        assert (release.get(path).status, release.get(path, token="wrong").status) == (200, 401)
    assert release.get("/workers", token=release.proxy_token).status == 401
    check_the_notes(release)

    tokens = (release.token, release.proxy_token)
    release.install({"requireProxyToken": False})
    assert (release.token, release.proxy_token) == tokens and release.get("/v1/models", token="any").status == 200


def test_the_manual_leads_to_a_first_hit(release):
    def run(block):
        script = re.sub(r"\b(helm|kubectl) ", rf"\1 -n {release.namespace} ", block).replace("REGISTRY/", "")
        env = release.api.env | {"PATH": f"{TOOLS}/bin:{os.environ['PATH']}"}
        return subprocess.run(
            ["bash", "-ec", script], cwd=ROOT, env=env, check=True, stdout=subprocess.PIPE, text=True
        ).stdout

    _, with_vllm, with_selector, _, two_turns = re.findall(
        r"```sh\n(.*?)```", (ROOT / "docs/kubernetes.md").read_text(), re.S
    )
    assert "--discover-pods=app=vllm" in run(with_selector.replace("install", "template"))
    release.enforce("baseline")
    run(with_vllm)
    release.await_rollout()
    # Only a kubelet could forward a port.
    two_turns = two_turns.partition("\n")[2].replace("127.0.0.1", release.find("service")["spec"]["clusterIP"])
    shown = re.findall(r"x-kvatlas-(?:worker|cached-tokens): (\S+)", run(two_turns))
    assert shown[0] == shown[2] and int(shown[1]) == 0 < int(shown[3])


def test_a_changed_token_needs_no_restart(release):
    release.install({})
    release.kubectl("patch", "secret", "kvatlas-tokens", "-p", json.dumps({"stringData": {"token": "new"}}))
    eventually(lambda: release.get("/status", token="new").status == 200)
    assert release.get("/status").status == 401


@pytest.mark.parametrize("order", [1, -1], ids=["ipv4", "ipv6"])
def test_rollouts_of_the_workers_and_of_the_router_cut_no_stream(release, node, monkeypatch, order):
    monkeypatch.setattr(node, "order", order)
    release.install(FLEET)
    check_a_hit(release)
    before = {pod.name for component in ("router", "vllm") for pod in release.pods(component)}
    # Each reply outlasts the 5 s for which a pod that is leaving goes on accepting.
    with release.streaming(release.post, chat("m", "Hello", 330)):
        for deployment in ("kvatlas-vllm", "kvatlas"):
            release.kubectl("rollout", "restart", "deployment", deployment)
            release.await_rollout()
            assert metric(release, "kvatlas_proxy_retries_total") == 0
    assert not before & {pod.name for component in ("router", "vllm") for pod in release.pods(component)}
    assert set(workers(release)) == {pod.name for pod in release.pods("vllm")}
    check_a_hit(release)


def test_relays_and_routers_meet_on_the_broker(release):
    release.install(RELAYED | {"router": {"replicas": 2}, "workers": {"ranks": 2}})
    expected = {pod.name: ("nats", 2) for pod in release.pods("vllm")}
    # Each call may reach either replica.
    for _ in range(4):
        eventually(
            lambda: {name: (each["source"], len(each["ranks"])) for name, each in workers(release).items()} == expected
        )
        eventually(lambda: metric(release, "kvatlas_other_replicas") == 1)
    check_a_hit(release)
    assert "iolation" not in release.pods("nats")[0].log
    assert names(release, "networkpolicies") == {"kvatlas", "kvatlas-nats", "kvatlas-vllm"}
    with release.streaming(release.post, chat("m", "Hello", 20)):
        release.kubectl("rollout", "restart", "deployment", "kvatlas-nats")
        release.await_rollout()
        eventually(
            lambda: metric(release, "kvatlas_other_replicas") == 1 and "broker_unreachable" not in warnings(release)
        )


def test_the_picker_serves_the_pool_that_the_chart_makes(release):
    release.install(FLEET | {"picker": {"enabled": True}, "networkPolicy": GATEWAYS})
    reference = release.find("inferencepool")["spec"]["endpointPickerRef"]
    assert (reference["kind"], reference["name"], reference["failureMode"]) == ("Service", "kvatlas", "FailClose")
    check_a_hit(release)
    check_the_notes(release)

    credentials = grpc.ssl_channel_credentials(release.authority.cert.read_bytes())
    name = [("grpc.ssl_target_name_override", f"kvatlas.{release.namespace}.svc")]
    with grpc.secure_channel(f"{release.address}:{reference['port']['number']}", credentials, name) as channel:
        call = Call(channel).ask(chat("m", "Hello", 1), CHAT).pick()
        assert set(call.endpoints) == {f"{pod.addresses[0]}:8000" for pod in release.pods("vllm")}
        call.reply()
    rules = release.find("networkpolicy")["spec"]["ingress"]
    assert [rule["from"] for rule in rules if rule["ports"][0]["port"] == "picker"] == [GATEWAYS["gateways"]]


def test_a_certificate_of_your_own_is_used_and_renewed(release, tmp_path):
    def store(authority):
        own = authority.issue("router", f"DNS:kvatlas.{release.namespace}.svc")
        files = {"ca.crt": authority.cert, "tls.crt": own.cert, "tls.key": own.key}
        data = {key: path.read_text() for key, path in files.items()}
        secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "own"}, "stringData": data}
        release.kubectl("apply", "-f", "-", stdin=json.dumps(secret))

    def answers():
        try:
            return release.get("/status").status == 200
        except (ssl.SSLError, ConnectionError):
            return False

    store(certify(tmp_path, "old"))
    release.install({"tls": {"secret": "own", "clientCertificates": True}})
    check_the_notes(release)
    anonymous = release.authority.client()
    anonymous.check_hostname = False
    assert release.get("/status", tls=anonymous).status == 403
    store(certify(tmp_path, "new"))
    release.trust("own")
    eventually(answers)


def test_everything_at_once_fits_the_schemas_of_its_operators(release):
    scaling = {"routers": {"enabled": True}, "workers": {"enabled": True, "prometheusUrl": "http://prometheus:9090"}}
    release.create({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "key"}, "stringData": {"api-key": "k"}})
    release.install(
        RELAYED
        | {"picker": {"enabled": True}, "networkPolicy": GATEWAYS, "tls": {"clientCertificates": True}}
        | {"monitoring": {"enabled": True, "labels": {"release": "prometheus"}}, "autoscaling": scaling}
        | {"workers": {"apiKeySecret": "key"}}
    )
    check_a_hit(release)
    (scrape,) = release.find("podmonitor")["spec"]["podMetricsEndpoints"]
    assert release.get("/metrics", token=release.secret(**scrape["authorization"]["credentials"])).status == 200
    rules = release.find("prometheusrule")
    alerts = [rule["alert"] for group in rules["spec"]["groups"] for rule in group["rules"]]
    assert alerts == re.findall(r"alert: (\w+)", (CHART / "monitoring/alerts.yml").read_text())
    assert rules["metadata"]["labels"]["release"] == "prometheus"
    dashboard = release.find("configmap", "kvatlas-dashboard")["data"]["kvatlas.json"]
    assert dashboard == (CHART / "monitoring/grafana.json").read_text()
    targets = [
        release.find(*each)["spec"]["scaleTargetRef"]["name"] for each in (["hpa"], ["scaledobject", "kvatlas-workers"])
    ]
    assert targets == ["kvatlas", "kvatlas-vllm"] and set(targets) <= names(release, "deployments")


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"workers": {"selector": {"app": "a"}}}, "set model"),
        (FLEET | {"workers": {"pool": "p"}}, "only one of"),
        (FLEET | {"picker": {"enabled": True}}, "networkPolicy.gateways"),
        ({"relays": {"enabled": True}}, "relays need"),
        ({"autoscaling": {"routers": {"enabled": True}}}, "needs nats"),
        ({"tls": {"enabled": False, "clientCertificates": True}}, "needs TLS"),
        ({"worker": {"pool": "p"}}, "worker"),
        ({"vllm": {"enable": True}}, "enable"),
    ],
)
def test_values_that_make_no_sense_are_refused(release, values, words):
    result = release.helm(values, check=False)
    assert result.returncode != 0 and words in result.stderr
