apiVersion: v2
name: kvatlas
description: A KV-cache index and router for a fleet of LLM servers
version: 0.1.0
appVersion: 0.1.0
# For sidecar containers, and for the sleep action of a preStop hook.
kubeVersion: ">=1.30.0-0"
