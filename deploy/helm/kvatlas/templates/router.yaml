{{- $router := list . "router" }}
{{- $name := include "kvatlas.name" . }}
{{- $tls := include "kvatlas.tls" . }}
{{- $pool := include "kvatlas.pool" . }}
{{- $labels := include "kvatlas.workerLabels" . | fromYaml }}
{{- $workers := .Values.workers }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "kvatlas.metadata" $router | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.routers.enabled }}
  replicas: {{ .Values.router.replicas }}
  {{- end }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      {{- include "kvatlas.selector" $router | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "kvatlas.selector" $router | nindent 8 }}
      {{- with .Values.router.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      {{- include "kvatlas.pod" (list . .Values.router) | nindent 6 }}
      serviceAccountName: {{ $name }}
      automountServiceAccountToken: {{ not (empty (or $pool $labels)) }}
      # More than --stop-delay and --drain-timeout together.
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds 15 }}
      containers:
        - name: router
          image: {{ include "kvatlas.image" . | quote }}
          args:
            - serve
            - --listen=[::]:8090
            # It goes on accepting until the Service and the gateways have noticed that it is leaving.
            - --stop-delay=5s
            - --drain-timeout={{ .Values.drainSeconds | int }}s
            - --max-index-bytes={{ .Values.router.maxIndexBytes }}
            - --token-file=/run/kvatlas/tokens/token
            - --guard-queries
            {{- if .Values.requireProxyToken }}
            - --proxy-token-file=/run/kvatlas/tokens/proxy-token
            {{- end }}
            {{- if $workers.apiKeySecret }}
            - --engine-api-key-file=/run/kvatlas/engines/api-key
            {{- end }}
            # A new replica is not behind the Service yet, so this leads it to the index of an old one.
            - --peers=http{{ if $tls }}s{{ end }}://{{ $name }}.{{ .Release.Namespace }}.svc:8090
            {{- if $tls }}
            - --tls-cert-file=/run/kvatlas/tls/tls.crt
            - --tls-key-file=/run/kvatlas/tls/tls.key
            - --engine-ca-file=/run/kvatlas/tls/ca.crt
            {{- end }}
            {{- if .Values.tls.clientCertificates }}
            - --tls-client-ca-file=/run/kvatlas/tls/ca.crt
            {{- end }}
            {{- if .Values.picker.enabled }}
            - --picker-listen=[::]:9002
            # This concerns only the picker, which the network policy guards.
            - --allow-unauthenticated
            {{- end }}
            {{- if .Values.nats.enabled }}
            - --nats=nats://{{ $name }}-nats:4222
            - --nats-user=router
            - --nats-password-file=/run/kvatlas/tokens/nats-router-password
            {{- end }}
            {{- if $pool }}
            - --discover-pool={{ $pool }}
            {{- else if $labels }}
            {{- $terms := list }}
            {{- range $key, $value := $labels }}{{ $terms = append $terms (printf "%s=%s" $key $value) }}{{ end }}
            - --discover-pods={{ join "," $terms }}
            - --discover-ports={{ join "," $workers.ports }}
            {{- end }}
            {{- if or $pool $labels }}
            - {{ printf "--model=%s" (toString .Values.model) | quote }}
            - --engine={{ $workers.engine }}
            - --discover-ranks={{ $workers.ranks }}
            {{- with $workers.family }}
            - --discover-family={{ . }}
            {{- end }}
            {{- if and $workers.eventsPort (not .Values.relays.enabled) }}
            - --discover-events-port={{ $workers.eventsPort }}
            - --discover-replay-port={{ $workers.replayPort }}
            {{- end }}
            {{- end }}
            {{- range .Values.router.args }}
            - {{ . | quote }}
            {{- end }}
          env:
            # For `kvatlas status` and `kvatlas drain` under `kubectl exec`.
            - {name: KVATLAS_TOKEN_FILE, value: /run/kvatlas/tokens/token}
          ports:
            - {name: http, containerPort: 8090}
            {{- if .Values.picker.enabled }}
            - {name: picker, containerPort: 9002}
            {{- end }}
          {{- $scheme := ternary "HTTP" "HTTPS" (empty $tls) }}
          readinessProbe:
            httpGet: {path: /ready, port: http, scheme: {{ $scheme }}}
            periodSeconds: 2
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /health, port: http, scheme: {{ $scheme }}}
            timeoutSeconds: 5
          resources: {{ toJson .Values.router.resources }}
          {{- include "kvatlas.unprivileged" . | nindent 10 }}
          volumeMounts:
            - {name: tokens, mountPath: /run/kvatlas/tokens, readOnly: true}
            {{- if $tls }}
            - {name: tls, mountPath: /run/kvatlas/tls, readOnly: true}
            {{- end }}
            {{- if $workers.apiKeySecret }}
            - {name: engines, mountPath: /run/kvatlas/engines, readOnly: true}
            {{- end }}
      # As files, these can be renewed while the router runs.
      volumes:
        - name: tokens
          secret: {secretName: {{ include "kvatlas.tokenSecret" . }}}
        {{- if $tls }}
        - name: tls
          secret: {secretName: {{ include "kvatlas.tlsSecret" . }}}
        {{- end }}
        {{- with $workers.apiKeySecret }}
        - name: engines
          secret: {secretName: {{ . }}}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "kvatlas.metadata" $router | nindent 2 }}
spec:
  ipFamilyPolicy: PreferDualStack
  selector:
    {{- include "kvatlas.selector" $router | nindent 4 }}
  ports:
    - {name: http{{ if $tls }}s{{ end }}, port: 8090, targetPort: http}
    {{- if .Values.picker.enabled }}
    - {name: picker, port: 9002, targetPort: picker, appProtocol: http2}
    {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "kvatlas.metadata" $router | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- include "kvatlas.selector" $router | nindent 6 }}
