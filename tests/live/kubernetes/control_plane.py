"""A real etcd, API server and controller manager. They must run in a network namespace of their own."""

import contextlib
import json
import os
import subprocess
from pathlib import Path

from certificates import certify
from harness import eventually, request

TOOLS = Path(os.environ["KVATLAS_KUBERNETES"])
HOST = "10.244.0.1"
URL = f"https://{HOST}:6443"
CONTROLLERS = "deployment,replicaset,serviceaccount,root-ca-cert-publisher"


class ControlPlane:
    def __init__(self, stage):
        self.folder = folder = stage.folder
        self.identity = certify(folder, "api", f"IP:{HOST}")
        self.tls = self.identity.client()
        (folder / "users.csv").write_text("admin,admin,1,system:masters\n")
        config = {
            "clusters": [{"name": "c", "cluster": {"server": URL, "certificate-authority": str(self.identity.cert)}}],
            "users": [{"name": "u", "user": {"token": "admin"}}],
            "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}],
            "current-context": "x",
        }
        (folder / "config").write_text(json.dumps(config))
        self.env = os.environ | {"KUBECONFIG": str(folder / "config"), "HOME": str(folder)}

        stage.start(TOOLS / "bin/etcd", "--data-dir", folder / "etcd", "--unsafe-no-fsync", port=2379)
        signer = self.change_signing_key()
        self.server = stage.start(
            *(TOOLS / "bin/kube-apiserver", "--etcd-servers=http://127.0.0.1:2379", "--authorization-mode=RBAC"),
            *(f"--bind-address={HOST}", f"--advertise-address={HOST}", f"--token-auth-file={folder}/users.csv"),
            *(f"--tls-cert-file={self.identity.cert}", f"--tls-private-key-file={self.identity.key}"),
            *(f"--service-account-key-file={signer.cert}", f"--service-account-signing-key-file={signer.key}"),
            *("--service-account-issuer=https://kubernetes.default.svc", f"--cert-dir={folder}"),
            "--service-cluster-ip-range=10.96.0.0/16,fd00:96::/112",
        )
        self.await_ready()
        stage.start(
            *(TOOLS / "bin/kube-controller-manager", f"--kubeconfig={folder}/config", f"--controllers={CONTROLLERS}"),
            *("--leader-elect=false", "--secure-port=0", f"--root-ca-file={self.identity.cert}"),
        )
        self.run("kubectl", "create", "-f", TOOLS / "definitions")
        self.run("kubectl", "wait", "--for=condition=Established", "crd", "--all")

    def change_signing_key(self):
        """After the server's next start, every token of a service account is void."""
        return certify(self.folder, "accounts")

    def await_ready(self):
        def is_ready():
            assert self.server.child.poll() is None, self.server.log[-3000:]
            with contextlib.suppress(OSError):
                return self.request("GET", "/readyz").status == 200

        eventually(is_ready, 120)

    def request(self, method, path, body=None, token="admin"):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        return request(
            method, URL + path, body, {"Authorization": f"Bearer {token}", "Content-Type": kind}, tls=self.tls
        )

    def call(self, method, path, body=None):
        """Raises OSError unless it succeeds."""
        reply = self.request(method, path, body)
        if reply.status >= 300:
            raise OSError(f"{method} {path}: {reply.body}")
        return reply.json

    def run(self, program, *words, stdin=None, check=True):
        command = [TOOLS / "bin" / program, *map(str, words)]
        result = subprocess.run(command, input=stdin, env=self.env, capture_output=True, text=True, timeout=900)
        assert result.returncode == 0 or not check, result.stderr
        return result
