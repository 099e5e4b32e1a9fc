{{- /* It takes a list: the root and a component. Each rule below has a peer, since one without would admit everyone. */}}
{{- define "kvatlas.networkPolicy" -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "kvatlas.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "kvatlas.selector" . | nindent 6 }}
  policyTypes: [Ingress]
{{- end }}

{{- if .Values.networkPolicy.enabled }}
{{- $peers := .Values.networkPolicy }}
{{- $routers := list (dict "podSelector" (dict "matchLabels" (include "kvatlas.selector" (list . "router") | fromYaml))) }}
{{ include "kvatlas.networkPolicy" (list . "router") }}
  ingress:
    - ports: [{port: http}]
      from: {{ concat $routers $peers.clients $peers.monitors | toJson }}
    {{- if .Values.picker.enabled }}
    - ports: [{port: picker}]
      from: {{ toJson $peers.gateways }}
    {{- end }}
{{- if .Values.vllm.enabled }}
---
{{ include "kvatlas.networkPolicy" (list . "vllm") }}
  ingress:
    - from: {{ toJson $routers }}
    {{- with concat $peers.gateways $peers.monitors }}
    - ports: [{port: http}]
      from: {{ toJson . }}
    {{- end }}
{{- end }}
{{- if .Values.nats.enabled }}
{{- $workers := list }}
{{- with include "kvatlas.workerLabels" . | fromYaml }}{{ $workers = list (dict "podSelector" (dict "matchLabels" .)) }}{{ end }}
---
{{ include "kvatlas.networkPolicy" (list . "nats") }}
  ingress:
    - ports: [{port: nats}]
      from: {{ concat $routers $workers $peers.publishers | toJson }}
{{- end }}
{{- end }}
