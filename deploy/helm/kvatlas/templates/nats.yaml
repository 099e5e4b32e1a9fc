{{- if .Values.nats.enabled }}
{{- $nats := list . "nats" }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "kvatlas.metadata" $nats | nindent 2 }}
data:
  nats.conf: |
    port: 4222
    authorization {
      users = [
        {user: worker, password: $WORKER_PASSWORD, permissions: {
          publish: ["kvatlas.default.events.>", "kvatlas.default.inbox.*"]
          subscribe: ["kvatlas.default.snapshot.*"]
        }}
        {user: router, password: $ROUTER_PASSWORD, permissions: {
          publish: ["kvatlas.default.snapshot.*", "kvatlas.default.inbox.*", "kvatlas.default.replicas"]
          subscribe: ["kvatlas.default.events.>", "kvatlas.default.inbox.*", "kvatlas.default.replicas"]
        }}
      ]
    }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "kvatlas.metadata" $nats | nindent 2 }}
spec:
  # Two brokers at once would each hear only a part of the fleet. While there is none, the routers serve on.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels:
      {{- include "kvatlas.selector" $nats | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "kvatlas.selector" $nats | nindent 8 }}
    spec:
      {{- include "kvatlas.pod" (list . .Values.router) | nindent 6 }}
      automountServiceAccountToken: false
      containers:
        - name: nats
          image: {{ .Values.nats.image | quote }}
          args: [--config, /run/nats/nats.conf]
          env:
            {{- range list "router" "worker" }}
            - name: {{ upper . }}_PASSWORD
              valueFrom:
                secretKeyRef: {name: {{ include "kvatlas.tokenSecret" $ }}, key: nats-{{ . }}-password}
            {{- end }}
          ports:
            - {name: nats, containerPort: 4222}
          readinessProbe:
            tcpSocket: {port: nats}
            periodSeconds: 2
          resources: {{ toJson .Values.nats.resources }}
          {{- include "kvatlas.unprivileged" . | nindent 10 }}
          volumeMounts:
            - {name: config, mountPath: /run/nats, readOnly: true}
      volumes:
        - name: config
          configMap: {name: {{ include "kvatlas.name" . }}-nats}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "kvatlas.metadata" $nats | nindent 2 }}
spec:
  selector:
    {{- include "kvatlas.selector" $nats | nindent 4 }}
  ports:
    - {name: nats, port: 4222, targetPort: nats}
{{- end }}
