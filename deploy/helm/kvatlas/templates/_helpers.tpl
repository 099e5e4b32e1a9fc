{{/* The name of the router's objects. It leaves room for the others' suffixes. */}}
{{- define "kvatlas.name" -}}
{{- $name := ternary .Release.Name (printf "%s-kvatlas" .Release.Name) (contains "kvatlas" .Release.Name) }}
{{- $name | trunc 52 | trimSuffix "-" }}
{{- end }}

{{/* These take a list: the root, and a component such as "router". */}}
{{- define "kvatlas.selector" -}}
app.kubernetes.io/name: kvatlas
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "kvatlas.metadata" -}}
name: {{ include "kvatlas.name" (first .) }}{{ if ne (last .) "router" }}-{{ last . }}{{ end }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "kvatlas.selector" . | nindent 2 }}
{{- end }}

{{- define "kvatlas.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{/* Each of these three gives a text that is empty for "no". */}}
{{- define "kvatlas.tls" -}}
{{- $tls := .Values.tls }}
{{- if ternary $tls.enabled (or .Values.picker.enabled $tls.secret $tls.clientCertificates) (kindIs "bool" $tls.enabled) }}yes{{ end }}
{{- end }}

{{- define "kvatlas.workerLabels" -}}
{{- if .Values.vllm.enabled }}
{{- include "kvatlas.selector" (list . "vllm") }}
{{- else }}
{{- range $key, $value := .Values.workers.selector }}
{{ $key | quote }}: {{ $value | toString | quote }}
{{- end }}
{{- end }}
{{- end }}

{{- define "kvatlas.pool" -}}
{{- if .Values.workers.pool }}{{ .Values.workers.pool }}{{ else if .Values.picker.enabled }}{{ include "kvatlas.name" . }}{{ end }}
{{- end }}

{{- define "kvatlas.tokenSecret" -}}
{{ .Values.tokenSecret | default (printf "%s-tokens" (include "kvatlas.name" .)) }}
{{- end }}

{{- define "kvatlas.tlsSecret" -}}
{{ .Values.tls.secret | default (printf "%s-tls" (include "kvatlas.name" .)) }}
{{- end }}

{{/* What every pod has. It takes a list: the root, and the component's values. */}}
{{- define "kvatlas.pod" -}}
# Services would otherwise add variables named KVATLAS_* and VLLM_*, which is how those programs are configured.
enableServiceLinks: false
{{- with (first .).Values.imagePullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- range $key, $value := pick (last .) "nodeSelector" "tolerations" "affinity" }}
{{- if $value }}
{{ $key }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}

{{- define "kvatlas.unprivileged" -}}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}
{{- end }}
