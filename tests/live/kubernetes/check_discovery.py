"""Discovery against the real API server, with only the permissions that the chart gives."""

import json

import pytest
from harness import eventually
from release import chat
from service_api import choosable, warnings, workers
from streams import usage_of

SELECTED = {"model": "m", "workers": {"selector": {"app": "engine"}, "eventsPort": 0}}


def add_pod(release, name, app="engine", ports=(8000,)):
    def container(port):
        args = ["mock-engine", "--worker", name, "--model", "m", "--listen", f"[::]:{port}", "--step-time", "20ms"]
        probe = {"httpGet": {"path": "/health", "port": port}}
        return {"name": f"engine-{port}", "image": "kvatlas", "args": args, "readinessProbe": probe}

    release.enforce("baseline")
    spec = {"containers": list(map(container, ports)), "automountServiceAccountToken": False}
    manifest = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "labels": {"app": app}}, "spec": spec}
    eventually(lambda: release.kubectl("get", "serviceaccount", "default", check=False).returncode == 0)
    release.create(manifest)
    return eventually(lambda: [pod for pod in release.node.live_pods(release.namespace, {}) if pod.name == name])[0]


def failure(release):
    return warnings(release).get("discovery_failed", {}).get("cause", "")


def test_pods_come_turn_unready_and_go(release):
    release.install(SELECTED)
    first = add_pod(release, "first")
    add_pod(release, "second")
    add_pod(release, "stranger", app="other")
    eventually(lambda: choosable(release) == {"first", "second"})

    first.fails_probe = True
    eventually(lambda: choosable(release) == {"second"})
    assert "not_ready" in warnings(release) and set(workers(release)) == {"first", "second"}
    first.fails_probe = False
    eventually(lambda: choosable(release) == {"first", "second"})

    release.kubectl("label", "--overwrite", "pod", "second", "app=other")
    release.kubectl("label", "--overwrite", "pod", "stranger", "app=engine")
    release.kubectl("delete", "pod", "first")
    eventually(lambda: set(workers(release)) == {"stranger"})
    assert usage_of(release.post("/v1/chat/completions", chat("m", "Hello", 1)))


def test_the_workers_stay_while_the_server_is_away_and_are_followed_with_a_new_token(release):
    release.install(SELECTED)
    add_pod(release, "stays")
    add_pod(release, "goes")
    eventually(lambda: choosable(release) == {"stays", "goes"})
    with release.streaming(release.post, chat("m", "Hello", 10)):
        release.api.server.kill()
        eventually(lambda: "cannot connect" in failure(release))
        assert choosable(release) == {"stays", "goes"} and release.get("/ready").status == 200

        release.api.change_signing_key()
        release.api.server.start()
        release.api.await_ready()
        eventually(lambda: "401" in failure(release))
        release.kubectl("delete", "pod", "goes")
        add_pod(release, "comes")
        assert set(workers(release)) == {"stays", "goes"}

        release.pods("router")[0].account_token = None
        eventually(lambda: set(workers(release)) == {"stays", "comes"} and not failure(release))


def test_a_watch_outlives_the_minute_after_which_the_server_ends_it(release):
    release.install(SELECTED)
    add_pod(release, "early")

    def count(verb):
        lines = release.api.request("GET", "/metrics").body.decode().splitlines()
        labels = ("apiserver_request_total{", 'resource="pods"', 'scope="namespace"', f'verb="{verb}"')
        return sum(int(line.split()[-1]) for line in lines if all(label in line for label in labels))

    eventually(lambda: choosable(release) == {"early"})
    lists, started = count("LIST"), release.get("/status").json["uptime_s"]
    eventually(lambda: release.get("/status").json["uptime_s"] > started + 62, 90)
    add_pod(release, "late")
    eventually(lambda: choosable(release) == {"early", "late"})
    assert count("LIST") == lists and "cannot watch" not in release.pods("router")[0].log


@pytest.mark.parametrize("family", ["ipv4", "ipv6"])
def test_a_pool_of_dual_stack_pods_with_two_ports_is_followed(release, family):
    spec = {"selector": {"matchLabels": {"app": "engine"}}, "targetPorts": [{"number": 8000}, {"number": 8001}]}
    spec["endpointPickerRef"] = {"name": "kvatlas", "port": {"number": 9002}}
    release.install({"model": "m", "workers": {"pool": "pool", "eventsPort": 0, "family": family}})
    assert "no InferencePool named pool" in failure(release)
    release.create(
        {
            "apiVersion": "inference.networking.k8s.io/v1",
            "kind": "InferencePool",
            "metadata": {"name": "pool"},
            "spec": spec,
        }
    )
    pod = add_pod(release, "a", ports=(8000, 8001))
    add_pod(release, "b", app="other")
    host = pod.addresses[0] if family == "ipv4" else f"[{pod.addresses[1]}]"
    eventually(lambda: choosable(release) == {"a:8000", "a:8001"})
    assert workers(release)["a:8001"]["url"] == f"http://{host}:8001"
    assert usage_of(release.post("/v1/chat/completions", chat("m", "Hello", 1)))

    change = {"spec": {"selector": {"matchLabels": {"app": "other"}}, "targetPorts": [{"number": 8000}]}}
    release.kubectl("patch", "inferencepool", "pool", "--type=merge", "-p", json.dumps(change))
    eventually(lambda: set(workers(release)) == {"b"})


def test_the_router_may_do_nothing_else(release):
    release.install({"model": "m", "workers": {"pool": "pool"}})
    token, own = release.pods("router")[0].account_token, f"namespaces/{release.namespace}"
    pools = f"/apis/inference.networking.k8s.io/v1/{own}/inferencepools"
    for method, path, status in (
        ("GET", f"/api/v1/{own}/pods", 200),
        ("GET", f"{pools}?fieldSelector=metadata.name=pool", 200),
        ("GET", pools, 403),
        ("GET", f"/api/v1/{own}/secrets", 403),
        ("GET", "/api/v1/namespaces/default/pods", 403),
        ("DELETE", f"/api/v1/{own}/pods/any", 403),
    ):
        assert release.api.request(method, path, token=token).status == status, path

    release.kubectl("delete", "rolebinding", "kvatlas")
    eventually(lambda: "forbidden" in failure(release), 90)
