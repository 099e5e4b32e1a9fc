{{- if .Values.monitoring.enabled }}
{{- $router := list . "router" }}
{{- $metadata := include "kvatlas.metadata" $router | fromYaml }}
{{- $_ := set $metadata "labels" (merge $metadata.labels .Values.monitoring.labels) }}
{{- $tlsSecret := include "kvatlas.tlsSecret" . }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{ toJson $metadata }}
spec:
  selector:
    matchLabels:
      {{- include "kvatlas.selector" $router | nindent 6 }}
  podMetricsEndpoints:
    - port: http
      authorization:
        credentials: {name: {{ include "kvatlas.tokenSecret" . }}, key: token}
      {{- if include "kvatlas.tls" . }}
      scheme: https
      tlsConfig:
        serverName: {{ include "kvatlas.name" . }}.{{ .Release.Namespace }}.svc
        ca:
          secret: {name: {{ $tlsSecret }}, key: ca.crt}
        {{- if .Values.tls.clientCertificates }}
        cert:
          secret: {name: {{ $tlsSecret }}, key: tls.crt}
        keySecret: {name: {{ $tlsSecret }}, key: tls.key}
        {{- end }}
      {{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{ toJson $metadata }}
spec:
  {{- .Files.Get "monitoring/alerts.yml" | nindent 2 }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "kvatlas.metadata" (list . "dashboard") | nindent 2 }}
    grafana_dashboard: "1"
data:
  kvatlas.json: {{ .Files.Get "monitoring/grafana.json" | toJson }}
{{- end }}
