{{- $name := include "kvatlas.name" . }}
{{- with .Values.autoscaling.routers }}
{{- if .enabled }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "kvatlas.metadata" (list $ "router") | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $name }}}
  minReplicas: {{ .minReplicas }}
  maxReplicas: {{ .maxReplicas }}
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: {{ .cpuPercent }}}
{{- end }}
{{- end }}
{{- with .Values.autoscaling.workers }}
{{- if .enabled }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "kvatlas.metadata" (list $ "workers") | nindent 2 }}
spec:
  scaleTargetRef:
    name: {{ .deployment | default (printf "%s-vllm" $name) }}
  minReplicaCount: {{ .minReplicas }}
  maxReplicaCount: {{ .maxReplicas }}
  triggers:
    - type: prometheus
      metadata:
        serverAddress: {{ .prometheusUrl | quote }}
        {{- $series := printf "kvatlas_workers_needed{job=\"%s/%s\",model=%q}" $.Release.Namespace $name (toString $.Values.model) }}
        query: {{ printf "%v * avg(avg_over_time(%s[5m]))" .headroom $series | quote }}
        # The estimate counts ranks, and a pod has this many.
        threshold: {{ mul $.Values.workers.ranks (len $.Values.workers.ports) | quote }}
        # While there is no estimate, the number of workers stays as it is.
        ignoreNullValues: "false"
{{- end }}
{{- end }}
