# Shared by the checks that run a Kubernetes control plane. KVATLAS_BUILD may name a folder that already has bin/kvatlas.

cache=${XDG_CACHE_HOME:-$HOME/.cache}/kvatlas
need_packages curl iproute2 openssl
need_conda "$cache/kubernetes" "kubernetes-server 1.34.*" "kubernetes-client 1.34.*" "kubernetes-helm 4.*" etcd
need_venv "$cache/envoy" tools/bench/picker/requirements.txt
need_venv build/venv scripts/requirements.txt
[[ -n ${KVATLAS_BUILD:-} ]] || build release kvatlas

# The definitions of the chart's custom resources come with their projects' Go modules.
need_conda "$cache/go" go-nocgo
definitions=$cache/kubernetes/definitions
mkdir -p "$definitions"
while read -r module file; do
  [[ -f $definitions/${file##*/} ]] && continue
  "$cache/go/bin/go" mod download "$module"
  install -m 644 "$("$cache/go/bin/go" env GOMODCACHE)/$module/$file" "$definitions"
done <<'LIST'
sigs.k8s.io/gateway-api-inference-extension@v1.6.2 config/crd/bases/inference.networking.k8s.io_inferencepools.yaml
github.com/prometheus-operator/prometheus-operator@v0.85.0 example/prometheus-operator-crd/monitoring.coreos.com_podmonitors.yaml
github.com/prometheus-operator/prometheus-operator@v0.85.0 example/prometheus-operator-crd/monitoring.coreos.com_prometheusrules.yaml
github.com/kedacore/keda/v2@v2.17.2 config/crd/bases/keda.sh_scaledobjects.yaml
LIST
export KVATLAS_KUBERNETES=$cache/kubernetes
