"""Two vLLM servers that are peers, behind a router that sends every request to the second."""

from harness import eventually, kvatlas
from servers import Server, answer_of, with_kvatlas


class PeerPair:
    def __init__(self, stage, model, flags, **settings):
        broker = stage.nats()
        self.router = stage.serve("--nats", broker.url)
        settings |= {"nats": broker.url, "peer_listen": "127.0.0.1:0"}
        self.source, self.worker = servers = [
            Server(
                stage,
                model,
                lambda url, name=name: (*flags, *with_kvatlas(**settings, worker=name, url=url)),
                env={"KVATLAS_FLEET_KEY": "k" * 32},
            )
            for name in ("source", "worker")
        ]
        for server in servers:
            server.wait_until_ready()
        eventually(lambda: [worker["healthy"] for worker in self.router.get("/workers").json] == [True, True])
        assert kvatlas("drain", "source", "--url", self.router.url).returncode == 0

    def compute_on_source(self, prompt):
        """Returns the source's answer from its own cache, once that is in its host tier."""
        self.source.complete(prompt)
        answer = self.source.complete(prompt)
        eventually(lambda: self.source.tier("offloaded_blocks_total", "host") and self._held(prompt) >= answer.cached)
        return answer

    def ask(self, prompt, max_tokens=8):
        """Returns the worker's answer, and the hit that the router predicted."""
        reply = self.router.post("/v1/completions", self.worker.body(prompt, max_tokens, logprobs=2), timeout=900)
        return answer_of(reply), int(reply.headers["x-kvatlas-cached-tokens"])

    def _held(self, prompt):
        found = self.router.post("/query", {"model_name": self.source.model, "token_ids": prompt}).json
        return found["instances"].get("source", {}).get("cpu", 0)
