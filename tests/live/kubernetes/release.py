"""The chart, installed in a namespace, as its operator and its clients see it."""

import base64
import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor

from certificates import Identity
from harness import ROOT, eventually, request
from streams import usage_of

CHART = ROOT / "deploy/helm/kvatlas"
GATEWAYS = {"gateways": [{"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "gateway"}}}]}


def chat(model, text, tokens):
    body = {"model": model, "messages": [{"role": "user", "content": text}], "max_tokens": tokens, "ignore_eos": True}
    return body | {"stream": True, "stream_options": {"include_usage": True}}


class Release:
    def __init__(self, node, namespace):
        self.node, self.api, self.namespace = node, node.control_plane, namespace
        self.kubectl("create", "namespace", namespace)
        self.enforce("restricted")

    def kubectl(self, *words, **options):
        return self.api.run("kubectl", "-n", self.namespace, *words, **options)

    def create(self, manifest):
        self.kubectl("create", "-f", "-", stdin=json.dumps(manifest))

    def find(self, kind, name="kvatlas"):
        return json.loads(self.kubectl("get", kind, name, "-o", "json").stdout)

    def secret(self, name, key):
        return base64.b64decode(self.find("secret", name)["data"][key]).decode()

    def enforce(self, level):
        """Has the API server refuse pods that fall short of this Pod Security Standard."""
        self.kubectl("label", "--overwrite", "namespace", self.namespace, f"pod-security.kubernetes.io/enforce={level}")

    def helm(self, values, *flags, check=True):
        words = ["upgrade", "--install", "kvatlas", CHART, "-n", self.namespace, "-f", "-", *flags]
        return self.api.run("helm", *words, stdin=json.dumps(values), check=check)

    def install(self, values):
        """Installs or upgrades, and returns once only ready pods of the new version are left."""
        if values.get("vllm", {}).get("enabled"):
            self.enforce("baseline")
        self.notes = self.helm(values).stdout
        self.await_rollout()
        self.token, self.proxy_token = (self.secret("kvatlas-tokens", key) for key in ("token", "proxy-token"))
        service = self.find("service")["spec"]
        self.address, self.tls = service["clusterIP"], None
        if service["ports"][0]["name"] == "https":
            self.trust(values.get("tls", {}).get("secret", "kvatlas-tls"))

    def trust(self, secret):
        files = {key: self.node.folder / f"{self.namespace}-{key}" for key in ("ca.crt", "tls.crt", "tls.key")}
        for key, path in files.items():
            path.write_text(self.secret(secret, key))
        self.authority = Identity(files["ca.crt"], None)
        self.tls = self.authority.client(Identity(files["tls.crt"], files["tls.key"]))
        self.tls.check_hostname = False

    def await_rollout(self):
        self.kubectl("rollout", "status", "deployment", "--timeout=10m")
        eventually(lambda: "deletionTimestamp" not in self.kubectl("get", "pods", "-o", "json").stdout, 300)

    def pods(self, component):
        return self.node.live_pods(self.namespace, {"app.kubernetes.io/component": component})

    def request(self, method, path, body=None, token=None, **options):
        headers = {"Authorization": f"Bearer {token or (self.proxy_token if path.startswith('/v1/') else self.token)}"}
        return request(method, f"http://{self.address}:8090{path}", body, headers, **({"tls": self.tls} | options))

    def get(self, path, **options):
        return self.request("GET", path, **options)

    def post(self, path, body=None, **options):
        return self.request("POST", path, body, **options)

    @contextlib.contextmanager
    def streaming(self, send, body, users=4):
        """Keeps streams open throughout, and checks that each is whole."""
        done = threading.Event()

        def use():
            count = 0
            while not done.is_set():
                assert usage_of(send("/v1/chat/completions", body))["completion_tokens"] == body["max_tokens"]
                count += 1
            return count

        with ThreadPoolExecutor(users) as threads:
            counts = [threads.submit(use) for _ in range(users)]
            try:
                yield
            finally:
                done.set()
        assert all(count.result() > 0 for count in counts)

    def close(self):
        self.node.abandoned.add(self.namespace)
        for pod in list(self.node.pods.values()):
            if pod.namespace == self.namespace:
                print(f"--- {pod.name}\n{pod.log[-4000:]}")
                assert "Sanitizer:" not in pod.log
