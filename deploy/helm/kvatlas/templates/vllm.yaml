{{- if .Values.vllm.enabled }}
{{- $vllm := list . "vllm" }}
{{- $workers := .Values.workers }}
{{- $port := first $workers.ports }}
{{- $relays := .Values.relays.enabled }}
{{- $surge := .Values.vllm.maxSurge }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "kvatlas.metadata" $vllm | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.workers.enabled }}
  replicas: {{ .Values.vllm.replicas }}
  {{- end }}
  # Loading a large model takes longer than the default of ten minutes.
  progressDeadlineSeconds: 3600
  strategy:
    rollingUpdate: {maxSurge: {{ $surge }}, maxUnavailable: {{ ternary 1 0 (eq (toString $surge) "0") }}}
  selector:
    matchLabels:
      {{- include "kvatlas.selector" $vllm | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "kvatlas.selector" $vllm | nindent 8 }}
    spec:
      {{- include "kvatlas.pod" (list . .Values.vllm) | nindent 6 }}
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds 30 }}
      {{- if $relays }}
      # A sidecar starts before the engine and stops after it, so it sees the cache's whole history.
      initContainers:
        {{- range $rank := until (int $workers.ranks) }}
        - name: relay-{{ $rank }}
          image: {{ include "kvatlas.image" $ | quote }}
          restartPolicy: Always
          args:
            - relay
            - --nats=nats://{{ include "kvatlas.name" $ }}-nats:4222
            - --nats-user=worker
            - --worker=$(POD_NAME)
            - --dp-rank={{ $rank }}
            - {{ printf "--model=%s" (toString $.Values.model) | quote }}
            - --url=http://$(POD_IP):{{ $port }}
            - --endpoint=tcp://127.0.0.1:{{ add $workers.eventsPort $rank }}
            - --bind
            {{- with $workers.replayPort }}
            - --replay-endpoint=tcp://127.0.0.1:{{ add . $rank }}
            {{- end }}
            - --checkpoint=/run/relay/rank-{{ $rank }}
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - name: KVATLAS_NATS_PASSWORD
              valueFrom:
                secretKeyRef: {name: {{ include "kvatlas.tokenSecret" $ }}, key: nats-worker-password}
          resources: {{ toJson $.Values.relays.resources }}
          {{- include "kvatlas.unprivileged" $ | nindent 10 }}
          volumeMounts:
            - {name: relay, mountPath: /run/relay}
        {{- end }}
      {{- end }}
      containers:
        - name: vllm
          image: {{ .Values.vllm.image | quote }}
          args:
            - {{ .Values.model | quote }}
            # By default vLLM listens on IPv4 only.
            - --host=$(POD_IP)
            - --port={{ $port }}
            - --enable-prompt-tokens-details
            # Without this, SIGTERM aborts its requests.
            - --shutdown-timeout={{ .Values.drainSeconds | int }}
            {{- if gt (int $workers.ranks) 1 }}
            - --data-parallel-size={{ $workers.ranks }}
            {{- end }}
            {{- if $workers.eventsPort }}
            {{- /* Events hold the prompts' tokens, so with a relay they stay on the pod's loopback. */}}
            {{- $host := ternary "tcp://127.0.0.1" "tcp://*" $relays }}
            {{- $events := dict "enable_kv_cache_events" true "publisher" "zmq" "endpoint" (printf "%s:%v" $host $workers.eventsPort) }}
            {{- with $workers.replayPort }}{{ $_ := set $events "replay_endpoint" (printf "%s:%v" $host .) }}{{ end }}
            - {{ printf "--kv-events-config=%s" (toJson $events) | squote }}
            {{- end }}
            {{- range .Values.vllm.args }}
            - {{ . | quote }}
            {{- end }}
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            {{- with $workers.apiKeySecret }}
            - {name: VLLM_API_KEY, valueFrom: {secretKeyRef: {name: {{ . }}, key: api-key}}}
            {{- end }}
            {{- range .Values.vllm.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: http, containerPort: {{ $port }}}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            # It goes on accepting until the routers and the gateways have noticed that it is leaving.
            preStop:
              sleep: {seconds: 5}
          resources: {{ toJson .Values.vllm.resources }}
          securityContext:
            allowPrivilegeEscalation: false
          volumeMounts:
            - {name: shared-memory, mountPath: /dev/shm}
            {{- range .Values.vllm.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - {name: shared-memory, emptyDir: {medium: Memory}}
        {{- if $relays }}
        - {name: relay, emptyDir: {}}
        {{- end }}
        {{- range .Values.vllm.volumes }}
        - {{ toJson . }}
        {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "kvatlas.metadata" $vllm | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- include "kvatlas.selector" $vllm | nindent 6 }}
{{- end }}
