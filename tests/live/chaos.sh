# Kills and pauses brokers, replicas and workers under load, and then checks every score against the workers' caches.
# It runs with the system's nats-server and with a current release, which is $CURRENT_NATS_SERVER or else built here.

build release kvatlas
need_venv build/venv scripts/requirements.txt

release=v2.15.3
current=${CURRENT_NATS_SERVER:-${XDG_CACHE_HOME:-$HOME/.cache}/kvatlas/nats-server-$release/nats-server}
if [[ ! -x $current ]]; then
  command -v go >/dev/null || fail "set CURRENT_NATS_SERVER to a current nats-server, or install a current Go to build one"
  say "building nats-server $release into ${current%/*}"
  CGO_ENABLED=0 GOBIN=${current%/*} go install "github.com/nats-io/nats-server/v2@$release" >&2
fi
for server in "$(command -v nats-server || echo /usr/sbin/nats-server)" "$current"; do
  PYTHONPATH=tests/e2e build/venv/bin/python tests/live/chaos.py "$server"
done
