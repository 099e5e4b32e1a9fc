# Checks the alert rules, runs their unit tests, and parses the Grafana dashboard's queries, all with promtool.

promtool=$(command -v promtool || echo "$root/build/promtool/usr/bin/promtool")
if [[ ! -x $promtool ]]; then
  # Installing the package would also start a Prometheus server that listens on every address.
  say "unpacking promtool from the prometheus package into build/promtool"
  mkdir -p build/promtool
  (cd build/promtool && apt-get -q download prometheus >&2 && dpkg-deb -x prometheus_*.deb . && rm prometheus_*.deb)
fi
need_packages python3

"$promtool" check rules --lint-fatal deploy/monitoring/alerts.yml
"$promtool" test rules deploy/monitoring/alerts_test.yml

mkdir -p build
python3 - >build/grafana-queries.json <<'PYTHON'
import json

panels = json.load(open("deploy/monitoring/grafana.json"))["panels"]
queries = [target["expr"].replace("$__rate_interval", "1m") for panel in panels for target in panel.get("targets", [])]
rules = [{"record": f"query_{number}", "expr": query} for number, query in enumerate(queries)]
print(json.dumps({"groups": [{"name": "grafana", "rules": rules}]}))
PYTHON
"$promtool" check rules build/grafana-queries.json
