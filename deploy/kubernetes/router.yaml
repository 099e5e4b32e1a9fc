apiVersion: apps/v1
kind: Deployment
metadata:
  name: kvatlas
spec:
  replicas: 2
  selector:
    matchLabels: {app: kvatlas}
  template:
    metadata:
      labels: {app: kvatlas}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8090"}
    spec:
      automountServiceAccountToken: false
      # The services here would otherwise add variables named KVATLAS_*, which is how kvatlas is configured.
      enableServiceLinks: false
      # More than --stop-delay and --drain-timeout together.
      terminationGracePeriodSeconds: 135
      securityContext: {runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: router
          image: kvatlas
          args:
            - serve
            - --listen=[::]:8090 # IPv4 and IPv6
            - --nats=nats://kvatlas-nats:4222
            - --stop-delay=5s
            - --drain-timeout=120s
            - --max-index-bytes=2GiB
          env:
            - name: KVATLAS_TOKEN
              valueFrom:
                secretKeyRef: {name: kvatlas, key: token}
            - name: KVATLAS_NATS_TOKEN
              valueFrom:
                secretKeyRef: {name: kvatlas, key: nats-token}
          ports:
            - {name: http, containerPort: 8090}
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 2
            failureThreshold: 2
          livenessProbe:
            httpGet: {path: /health, port: http}
          resources:
            requests: {cpu: "2", memory: 1Gi}
            limits: {memory: 5Gi}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
---
apiVersion: v1
kind: Service
metadata:
  name: kvatlas
spec:
  selector: {app: kvatlas}
  ports:
    - {name: http, port: 8090, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: kvatlas
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: kvatlas}
