# The broker keeps no state: after a restart, routers fetch what they missed from the workers.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: kvatlas-nats
spec:
  replicas: 1
  selector:
    matchLabels: {app: kvatlas-nats}
  template:
    metadata:
      labels: {app: kvatlas-nats}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 10001, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: nats
          image: nats:2.10
          args: [--addr, 0.0.0.0, --port, "4222", --auth, $(TOKEN)]
          env:
            - name: TOKEN
              valueFrom:
                secretKeyRef: {name: kvatlas, key: nats-token}
          ports:
            - {name: nats, containerPort: 4222}
          readinessProbe:
            tcpSocket: {port: nats}
          resources:
            requests: {cpu: 250m, memory: 128Mi}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
---
apiVersion: v1
kind: Service
metadata:
  name: kvatlas-nats
spec:
  selector: {app: kvatlas-nats}
  ports:
    - {name: nats, port: 4222, targetPort: nats}
