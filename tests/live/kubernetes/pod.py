"""Runs a pod's containers as processes, with the pod's own addresses, volumes, variables, probes and way of stopping.

Images are not pulled: `programs` says what stands for each. Users, capabilities and limits are not applied.
"""

import base64
import contextlib
import os
import re
import signal
import socket
import ssl
import subprocess
import time

from control_plane import HOST
from harness import eventually, request

# Its arguments are a folder and a mount point for each volume, then "--" and the command.
MOUNT = """mount -t tmpfs none /run && mount --bind "$0" /etc/hosts || exit
while [ "$1" != -- ]; do mkdir -p "$2" && mount --bind "$1" "$2" && shift 2 || exit; done
shift && exec "$@"
"""
ANY_CERTIFICATE = ssl._create_unverified_context()


def ip(*words, inside=()):
    subprocess.run([*inside, "ip", *words], check=True)


class Pod:
    def __init__(self, node, manifest, number):
        self.node, self.api, self.spec = node, node.control_plane, manifest["spec"]
        self.name, self.namespace, self.uid = (manifest["metadata"][key] for key in ("name", "namespace", "uid"))
        self.labels = manifest["metadata"].get("labels", {})
        self.path = f"/api/v1/namespaces/{self.namespace}/pods/{self.name}"
        self.folder = node.folder / f"{self.namespace}-{self.name}-{number}"
        self.addresses = [f"10.244.{1 + number // 250}.{1 + number % 250}", f"fd00:244::1:{number + 1}"][:: node.order]
        self.number, self.processes = number, {}
        self.is_ready = self.is_terminating = self.fails_probe = False
        self.account_token = None

    def run(self):
        """Returns when the pod has been deleted."""
        self._make_network()
        try:
            self._retry(lambda: self.api.call("POST", f"{self.path}/binding", self._binding()))
            self._retry(self._write_volumes)
            for container in [*self.spec.get("initContainers", []), *self.spec["containers"]]:
                self._start(container)
            shown = None
            while not self.is_terminating:
                with contextlib.suppress(OSError):
                    self._write_volumes()
                    self.is_ready = not self.fails_probe and all(map(self._passes_probe, self.spec["containers"]))
                    if shown != self.is_ready:
                        self.api.call("PATCH", f"{self.path}/status", {"status": self._status()})
                        shown = self.is_ready
                time.sleep(0.5)
            self._stop()
            self._retry(lambda: self.api.request("DELETE", f"{self.path}?gracePeriodSeconds=0"))
        finally:
            self.kill()

    def kill(self):
        for process in [*self.processes.values(), self.holder]:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def port(self, name):
        ports = [port for container in self.spec["containers"] for port in container.get("ports", [])]
        return next((port["containerPort"] for port in ports if port.get("name") == name), name)

    def execute(self, container, *command):
        """As `kubectl exec` does."""
        found = next(each for each in self.spec["containers"] if each["name"] == container)
        inside = ["nsenter", "--net", "--mount", "--target", str(self.processes[container].pid)]
        return subprocess.run([*inside, *command], env=self._variables(found), capture_output=True, text=True)

    @property
    def log(self):
        return "".join(path.read_text(errors="replace") for path in sorted(self.folder.glob("*.log")))

    def _retry(self, step):
        while not self.node.is_closing:
            with contextlib.suppress(OSError):
                return step()
            time.sleep(0.2)
        return None

    def _binding(self):
        return {"metadata": {"name": self.name}, "target": {"name": "node"}}

    def _status(self):
        conditions = [{"type": "Ready", "status": str(self.is_ready)}]
        addresses = {"podIP": self.addresses[0], "podIPs": [{"ip": address} for address in self.addresses]}
        return {"phase": "Running", "conditions": conditions} | addresses

    def _make_network(self):
        self.holder = subprocess.Popen(["unshare", "--net", "sleep", "infinity"], start_new_session=True)
        eventually(lambda: os.readlink(f"/proc/{self.holder.pid}/ns/net") != os.readlink("/proc/self/ns/net"))
        self.inside = ["nsenter", "--net", "--target", str(self.holder.pid)]
        link = f"pod{self.number}"
        ip("link", "add", link, "up", "master", "pods", "type", "veth", "peer", "eth0", "netns", str(self.holder.pid))
        for device in ("lo", "eth0"):
            ip("link", "set", device, "up", inside=self.inside)
        for address in self.addresses:
            prefix = [f"{address}/64", "nodad"] if ":" in address else [f"{address}/16"]
            ip("address", "add", *prefix, "dev", "eth0", inside=self.inside)
        ip("route", "add", "default", "via", HOST, inside=self.inside)

    def _read(self, kind, name):
        data = self.api.call("GET", f"/api/v1/namespaces/{self.namespace}/{kind}/{name}")["data"]
        return {key: base64.b64decode(text).decode() if kind == "secrets" else text for key, text in data.items()}

    def _files(self, volume):
        if "secret" in volume:
            return self._read("secrets", volume["secret"]["secretName"])
        if "configMap" in volume:
            return self._read("configmaps", volume["configMap"]["name"])
        if "projected" not in volume:
            return {}
        if not self.account_token:
            account = f"/api/v1/namespaces/{self.namespace}/serviceaccounts/{self.spec['serviceAccountName']}"
            wanted = {"spec": {"boundObjectRef": {"apiVersion": "v1", "kind": "Pod", "name": self.name}}}
            self.account_token = self.api.call("POST", f"{account}/token", wanted)["status"]["token"]
        return self._read("configmaps", "kube-root-ca.crt") | {"token": self.account_token, "namespace": self.namespace}

    def _write_volumes(self):
        self.folder.mkdir(exist_ok=True)
        for volume in self.spec.get("volumes", []):
            folder = self.folder / volume["name"]
            folder.mkdir(exist_ok=True)
            for name, text in self._files(volume).items():
                (folder / ".new").write_text(text)
                (folder / ".new").rename(folder / name)

    def _variables(self, container):
        env = os.environ | {"KUBERNETES_SERVICE_HOST": HOST, "KUBERNETES_SERVICE_PORT": "6443"}
        fields = {"metadata.name": self.name, "status.podIP": self.addresses[0]}
        for variable in container.get("env", []):
            source = variable.get("valueFrom", {})
            if secret := source.get("secretKeyRef"):
                env[variable["name"]] = self._read("secrets", secret["name"])[secret["key"]]
            else:
                env[variable["name"]] = fields[source["fieldRef"]["fieldPath"]] if source else variable["value"]
        return env

    def _start(self, container):
        env = self._retry(lambda: self._variables(container))
        words = [re.sub(r"\$\((\w+)\)", lambda name: env[name[1]], word) for word in container.get("args", [])]
        command = self.node.programs[container["image"].partition(":")[0]](words)
        mounts = [
            word
            for mount in container.get("volumeMounts", [])
            for word in (self.folder / mount["name"], mount["mountPath"])
        ]
        command = [*self.inside, "unshare", "--mount", "sh", "-c", MOUNT, self.node.hosts, *mounts, "--", *command]
        with open(self.folder / f"{container['name']}.log", "ab") as log:
            process = subprocess.Popen(list(map(str, command)), env=env, stdout=log, stderr=log, start_new_session=True)
        self.processes[container["name"]] = process

    def _passes_probe(self, container):
        probe, address = container.get("readinessProbe", {}), self.addresses[0]
        with contextlib.suppress(OSError):
            if get := probe.get("httpGet"):
                host, tls = f"[{address}]" if ":" in address else address, get["scheme"] == "HTTPS" and ANY_CERTIFICATE
                return request("GET", f"http://{host}:{self.port(get['port'])}{get['path']}", tls=tls).status == 200
            if "tcpSocket" in probe:
                socket.create_connection((address, self.port(probe["tcpSocket"]["port"]))).close()
            return self.processes[container["name"]].poll() is None
        return False

    def _stop(self):
        deadline = time.monotonic() + self.spec["terminationGracePeriodSeconds"]
        for container in [*self.spec["containers"], *self.spec.get("initContainers", [])]:
            if self.node.is_closing or self.namespace in self.node.abandoned:
                return
            time.sleep(container.get("lifecycle", {}).get("preStop", {}).get("sleep", {}).get("seconds", 0))
            process = self.processes[container["name"]]
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(deadline - time.monotonic(), 0))
