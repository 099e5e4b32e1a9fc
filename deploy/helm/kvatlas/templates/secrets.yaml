{{- $name := include "kvatlas.name" . }}
{{- if not .Values.tokenSecret }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace (include "kvatlas.tokenSecret" .)).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "kvatlas.metadata" (list . "tokens") | nindent 2 }}
data:
  {{- /* NATS reads a password that starts with a digit as a number. */}}
  {{- range list "token" "proxy-token" "nats-router-password" "nats-worker-password" }}
  {{ . }}: {{ get $kept . | default (printf "k%s" (randAlphaNum 40) | b64enc) }}
  {{- end }}
{{- end }}
{{- if and (include "kvatlas.tls" .) (not .Values.tls.secret) }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "kvatlas.metadata" (list . "tls") | nindent 2 }}
type: kubernetes.io/tls
data:
  {{- with (lookup "v1" "Secret" .Release.Namespace (include "kvatlas.tlsSecret" .)).data }}
  {{- toYaml . | nindent 2 }}
  {{- else }}
  {{- $service := printf "%s.%s" $name .Release.Namespace }}
  {{- $names := list $name $service (printf "%s.svc" $service) (printf "%s.svc.cluster.local" $service) "localhost" }}
  {{- $authority := genCA (printf "%s-ca" $name) 3650 }}
  {{- $own := genSignedCert $name (list "127.0.0.1" "::1") $names 3650 $authority }}
  ca.crt: {{ $authority.Cert | b64enc }}
  tls.crt: {{ $own.Cert | b64enc }}
  tls.key: {{ $own.Key | b64enc }}
  {{- end }}
{{- end }}
