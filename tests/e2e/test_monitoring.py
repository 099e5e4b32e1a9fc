"""The alert rules and the Grafana dashboard against a real service's metrics."""

import json
import re

from harness import ROOT, eventually
from streams import metric

FOLDER = ROOT / "deploy/monitoring"
ADDED_BY_PROMETHEUS = {"job", "instance"}


def queries():
    rules = re.findall(r"expr: (.*?)\n {8}\w", (FOLDER / "alerts.yml").read_text(), re.DOTALL)
    dashboard = json.loads((FOLDER / "grafana.json").read_text())
    panels = [target["expr"] for panel in dashboard["panels"] for target in panel.get("targets", [])]
    assert len(rules) == (FOLDER / "alerts.yml").read_text().count("- alert:") and panels
    return rules + panels + [variable["query"] for variable in dashboard["templating"]["list"]]


def test_every_metric_and_label_that_they_name_exists(stage, fake):
    nats = stage.nats()
    service = stage.serve("--nats", nats.url)
    stage.mock_engine("w", "--nats", nats.url, "--no-delay")
    body = {"model": "m", "prompt": "hello", "max_tokens": 1}
    eventually(lambda: service.post("/v1/completions", body).status == 200)
    fake(service, "bad", {"/v1/completions": lambda handler: handler.hang_up()})
    prompts = ({"prompt": [number] * 40} for number in range(10**6))
    eventually(
        lambda: service.post("/v1/completions", body | next(prompts)) and metric(service, "kvatlas_worker_errors_total")
    )
    eventually(
        lambda: service.post("/v1/completions", body | next(prompts)) and metric(service, "kvatlas_workers_needed")
    )
    service.post("/register", {"instance_id": "no feed", "model_name": "other", "url": "http://127.0.0.1:1"})
    eventually(lambda: b"kvatlas_problem{" in service.get("/metrics").body)

    series = {}
    for name, labels in re.findall(r"^(kvatlas_\w+)(.*)", service.get("/metrics").body.decode(), re.MULTILINE):
        series.setdefault(name, set()).update(re.findall(r'(\w+)="', labels))

    for query in queries():
        names = set(re.findall(r"kvatlas_\w+", query))
        assert names <= series.keys(), query
        used = set(re.findall(r'(\w+)(?:=~?|!=|!~)"', query))
        for group in re.findall(r"\b(?:by|on) \((.*?)\)", query):
            used.update(group.split(", "))
        assert used <= ADDED_BY_PROMETHEUS.union(*(series[name] for name in names)), query
