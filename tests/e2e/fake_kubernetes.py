"""The part of a Kubernetes API server that discovery uses. `./run check kubernetes` has the real one."""

import json
import queue
import uuid
from dataclasses import astuple
from urllib.parse import parse_qsl, urlsplit

from certificates import certify
from fake_worker import FakeWorker

PODS = "/api/v1/namespaces/team/pods"
POOLS = "/apis/inference.networking.k8s.io/v1/namespaces/team/inferencepools"
PAGE = 2


def pod(name, *addresses, ready=True, labels=None, phase="Running", uid=None):
    metadata = {"name": name, "uid": uid or str(uuid.uuid5(uuid.NAMESPACE_DNS, name)), "labels": labels or {"app": "a"}}
    status = {"phase": phase, "conditions": [{"type": "Ready", "status": str(ready)}]}
    return {
        "metadata": metadata,
        "status": status | ({"podIPs": [{"ip": ip} for ip in addresses]} if addresses else {}),
    }


def pool(name, labels, *ports):
    spec = {"selector": {"matchLabels": labels}, "targetPorts": [{"number": port} for port in ports]}
    return {"metadata": {"name": name}, "spec": spec}


def matches(found, query):
    selector = query.get("labelSelector") or query["fieldSelector"]
    fields = found["metadata"].get("labels", {}) | {"metadata.name": found["metadata"]["name"]}
    return all(fields.get(key) == value for key, value in (term.split("=") for term in selector.split(",")))


class FakeKubernetes:
    """While `refusal` is a status, every new request gets it."""

    def __init__(self, folder):
        self.objects = {PODS: {}, POOLS: {}}
        self.version, self.refusal, self.lists, self.watches = 0, None, 0, []
        self.token = "first"
        self.account = folder / "account"
        self.account.mkdir()
        identity = certify(folder, "api")
        for name, text in {"token": self.token, "namespace": "team", "ca.crt": identity.cert.read_text()}.items():
            (self.account / name).write_text(text)
        self.server = FakeWorker(dict.fromkeys(self.objects, self._answer), astuple(identity))
        self.env = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": str(self.server.server_port)}

    def put(self, new, kind=PODS, event="MODIFIED"):
        """With None for an event, the watches miss it."""
        self.version += 1
        new["metadata"]["resourceVersion"] = str(self.version)
        self.objects[kind][new["metadata"]["name"]] = new
        for path, query, events in self.watches:
            if event and path == kind and matches(new, query):
                events.put({"type": event, "object": new})

    def delete(self, name, kind=PODS, event="DELETED"):
        self.put(self.objects[kind][name], kind, event)
        del self.objects[kind][name]

    def end_watches(self, *last_events):
        watches, self.watches = self.watches, []
        for _, _, events in watches:
            for event in (*last_events, None):
                events.put(event)

    def _answer(self, handler):
        url = urlsplit(handler.path)
        query = dict(parse_qsl(url.query))
        if refusal := self.refusal or (handler.headers["Authorization"] != f"Bearer {self.token}" and 401):
            return handler.reply(refusal, {"kind": "Status", "message": f"refused with {refusal}"})
        current = [found for found in self.objects[url.path].values() if matches(found, query)]
        if "watch" in query:
            return self._watch(handler, url.path, query, current)
        start = int(query.get("continue", "+/0").removeprefix("+/"))
        self.lists += start == 0
        more = {"continue": f"+/{start + PAGE}"} if start + PAGE < len(current) else {}
        metadata = {"resourceVersion": str(self.version)} | more
        return handler.reply(200, {"metadata": metadata, "items": current[start : start + PAGE]})

    def _watch(self, handler, path, query, current):
        events = queue.SimpleQueue()
        self.watches.append((path, query, events))
        for found in current:
            if int(found["metadata"]["resourceVersion"]) > int(query["resourceVersion"]):
                events.put({"type": "MODIFIED", "object": found})
        handler.begin()
        for event in iter(events.get, None):
            line = event if isinstance(event, bytes) else json.dumps(event).encode() + b"\n"
            handler.chunk(line[:10])
            handler.chunk(line[10:])
        handler.chunk(b"")

    def close(self):
        self.end_watches()
        self.server.shutdown()
        self.server.server_close()
