{{- /* Refuses values that contradict each other. It makes no object. */}}
{{- with .Values }}
{{- $ways := len (compact (list .workers.selector .workers.pool .vllm.enabled)) }}
{{- if gt $ways 1 }}
{{- fail "set only one of workers.selector, workers.pool and vllm.enabled" }}
{{- else if and (eq $ways 1) (not .model) }}
{{- fail "set model to the name that requests give" }}
{{- else if and .picker.enabled (eq $ways 0) }}
{{- fail "the picker needs workers.selector, workers.pool or vllm.enabled" }}
{{- else if and .picker.enabled .networkPolicy.enabled (not .networkPolicy.gateways) }}
{{- fail "set networkPolicy.gateways to your gateway's pods, or nothing could reach the picker" }}
{{- else if and .vllm.enabled (or (ne (len .workers.ports) 1) (ne .workers.engine "vllm") .workers.family) }}
{{- fail "with vllm.enabled, workers.ports has one port, workers.engine is vllm, and workers.family is empty" }}
{{- else if and .relays.enabled (not (and .vllm.enabled .nats.enabled)) }}
{{- fail "relays need vllm.enabled and nats.enabled" }}
{{- else if and .relays.enabled (not .workers.eventsPort) }}
{{- fail "relays need workers.eventsPort, at which they read their engines" }}
{{- else if and .tls.clientCertificates (not (include "kvatlas.tls" $)) }}
{{- fail "tls.clientCertificates needs TLS" }}
{{- else if and .autoscaling.routers.enabled (not .nats.enabled) }}
{{- fail "autoscaling.routers needs nats.enabled, so that the replicas share their load" }}
{{- else if and .autoscaling.workers.enabled (not (and .model .monitoring.enabled .autoscaling.workers.prometheusUrl)) }}
{{- fail "autoscaling.workers needs model, monitoring.enabled and autoscaling.workers.prometheusUrl" }}
{{- else if and .autoscaling.workers.enabled (not (or .vllm.enabled .autoscaling.workers.deployment)) }}
{{- fail "set autoscaling.workers.deployment to the workers' Deployment" }}
{{- end }}
{{- end }}
