# Stock vLLM with the relay as a sidecar, which needs Kubernetes 1.29 or later. The relay starts before the engine
# and stops after it, so it sees the cache's whole history. Events hold tokens, so they stay on the pod's loopback.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  replicas: 2
  selector:
    matchLabels: {app: vllm}
  template:
    metadata:
      labels: {app: vllm}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      initContainers:
        - name: relay
          image: kvatlas
          restartPolicy: Always
          args:
            - relay
            - --nats=nats://kvatlas-nats:4222
            - --worker=$(POD_NAME)
            - --model=Qwen/Qwen3-0.6B
            - --url=http://$(POD_IP):8000
            - --endpoint=tcp://127.0.0.1:5557
            - --bind
            - --replay-endpoint=tcp://127.0.0.1:5657
            - --checkpoint=/state/checkpoint
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - name: KVATLAS_NATS_TOKEN
              valueFrom:
                secretKeyRef: {name: kvatlas, key: nats-token}
          volumeMounts:
            - {name: state, mountPath: /state}
          resources:
            requests: {cpu: 100m, memory: 128Mi}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
      containers:
        - name: vllm
          image: vllm/vllm-openai:v0.35.0
          args:
            - Qwen/Qwen3-0.6B
            - --host=$(POD_IP) # by default vLLM listens on IPv4 only
            - --port=8000
            - --enable-prompt-tokens-details
            - --kv-events-config
            - >-
              {"enable_kv_cache_events": true, "publisher": "zmq",
              "endpoint": "tcp://127.0.0.1:5557", "replay_endpoint": "tcp://127.0.0.1:5657"}
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: http}
          volumeMounts:
            - {name: shared-memory, mountPath: /dev/shm}
          resources:
            limits: {nvidia.com/gpu: "1"}
      volumes:
        - {name: state, emptyDir: {}}
        - {name: shared-memory, emptyDir: {medium: Memory}}
