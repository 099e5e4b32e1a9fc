{{- $router := list . "router" }}
{{- $name := include "kvatlas.name" . }}
{{- $pool := include "kvatlas.pool" . }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "kvatlas.metadata" $router | nindent 2 }}
automountServiceAccountToken: false
{{- if or $pool (include "kvatlas.workerLabels" .) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "kvatlas.metadata" $router | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  {{- with $pool }}
  - apiGroups: [inference.networking.k8s.io]
    resources: [inferencepools]
    resourceNames: [{{ . | quote }}]
    verbs: [list, watch]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "kvatlas.metadata" $router | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}
{{- end }}
