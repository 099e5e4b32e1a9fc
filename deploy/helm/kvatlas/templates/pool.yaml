{{- if and .Values.picker.enabled (not .Values.workers.pool) }}
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  {{- include "kvatlas.metadata" (list . "router") | nindent 2 }}
spec:
  selector:
    matchLabels: {{ include "kvatlas.workerLabels" . | fromYaml | toJson }}
  targetPorts:
    {{- range .Values.workers.ports }}
    - number: {{ . }}
    {{- end }}
  endpointPickerRef:
    name: {{ include "kvatlas.name" . }}
    port: {number: 9002}
    failureMode: {{ .Values.picker.failureMode }}
{{- end }}
