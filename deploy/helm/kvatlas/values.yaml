# docs/kubernetes.md goes through these, from `helm install` to a first hit.

# The model's name, as requests give it.
model: ""

# Where you pushed the image of deploy/Dockerfile. The tag is by default the chart's appVersion.
image:
  repository: kvatlas
  tag: ""
imagePullSecrets: []

# When a router or a vLLM pod is stopped, its requests in flight get this long to finish.
drainSeconds: 300

router:
  # Replicas share their load only through NATS.
  replicas: 1
  # Further flags of `kvatlas serve`, such as --salt-header=x-tenant.
  args: []
  # The memory limit covers this, 1 GiB of request bodies and the history.
  maxIndexBytes: 2GiB
  resources:
    requests: {cpu: "2", memory: 1Gi}
    limits: {memory: 5Gi}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

# The pods that serve the model, in the release's namespace. Set `selector` or `pool`, or enable `vllm` below.
workers:
  # Their labels, such as {app: vllm}, and their HTTP ports.
  selector: {}
  ports: [8000]
  # Or an InferencePool that exists already, and has both.
  pool: ""
  # vllm, sglang or trtllm.
  engine: vllm
  # Where they publish KV events over ZMQ, and replay them. Set both to 0 if they use NATS, or have no events.
  eventsPort: 5557
  replayPort: 5657
  # Data-parallel ranks behind each port.
  ranks: 1
  # ipv4 or ipv6, if the engines do not listen at a dual-stack pod's first address.
  family: ""
  # A Secret whose key api-key holds the engines' API key, if they have one.
  apiKeySecret: ""

# Has the chart run the workers too.
vllm:
  enabled: false
  image: vllm/vllm-openai:v0.36.0
  replicas: 2
  # Further flags of `vllm serve`.
  args: []
  env: []
  volumes: []
  volumeMounts: []
  resources:
    limits: {nvidia.com/gpu: "1"}
  # With 0, a rollout needs no spare GPU, and runs with one worker fewer.
  maxSurge: 1
  nodeSelector: {}
  tolerations: []
  affinity: {}

# A relay beside each of those vLLM ranks, which publishes on NATS. It needs `vllm` and `nats`.
relays:
  enabled: false
  resources:
    requests: {cpu: 100m, memory: 128Mi}

# A broker, for relays and for several routers. It keeps no state.
nats:
  enabled: false
  image: nats:2.10
  resources:
    requests: {cpu: 250m, memory: 128Mi}

# Serves a gateway as the endpoint picker of an InferencePool. Unless `workers.pool` names one, the chart makes it.
picker:
  enabled: false
  # With FailOpen, the gateway chooses the workers itself while no router answers.
  failureMode: FailClose

tls:
  # By default it is on with the picker, because gateways expect that, or with a secret.
  enabled: null
  # A Secret with tls.crt, tls.key and ca.crt, for the Service's name. Without one, the chart signs its own certificate.
  secret: ""
  # Admits only clients with a certificate from that ca.crt.
  clientCertificates: false

# A Secret with the keys token and proxy-token, and for NATS nats-router-password and nats-worker-password. Without one,
# the chart makes random ones and keeps them across upgrades. That does not work through `helm template`.
tokenSecret: ""
# Whether the proxy's clients must send proxy-token. Otherwise their own keys go on to the engines.
requireProxyToken: true

# Who may connect. Each list holds peers as a NetworkPolicy's `from` does.
networkPolicy:
  enabled: true
  # To the proxy and the API. By default, the pods of the release's namespace.
  clients:
    - podSelector: {}
  # To the picker and the workers: your gateway's pods.
  gateways: []
  # To /metrics of the routers and the workers: your Prometheus.
  monitors: []
  # To NATS, beside the routers and the workers of `workers.selector` or `vllm`.
  publishers: []

# A PodMonitor and the alert rules for the Prometheus Operator, and the dashboard for Grafana's sidecar.
monitoring:
  enabled: false
  # The labels by which your Prometheus selects them.
  labels: {}

autoscaling:
  # By their CPU time. It needs `nats`.
  routers:
    enabled: false
    minReplicas: 2
    maxReplicas: 8
    cpuPercent: 60
  # By the routers' estimate of the workers that the traffic needs. It needs KEDA, and `monitoring`.
  workers:
    enabled: false
    # The workers' Deployment, if it is not the chart's.
    deployment: ""
    prometheusUrl: ""
    minReplicas: 1
    maxReplicas: 8
    headroom: 1.2
