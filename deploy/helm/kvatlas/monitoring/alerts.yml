# Prometheus alert rules for `kvatlas serve`. The replicas of one deployment must share a `job` label.
groups:
  - name: kvatlas-service
    rules:
      - alert: KvatlasDown
        expr: max by (job) (max_over_time(kvatlas_ready[1h])) unless on (job) kvatlas_ready == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No replica of {{ $labels.job }} is ready
          description: Check the replicas' logs, and that Prometheus can read /metrics.

      - alert: KvatlasNoWorkerInService
        expr: |
          max by (job, model, routing_group) (max_over_time(kvatlas_worker_in_service[30m])) == 1
            unless on (job, model, routing_group) kvatlas_worker_in_service == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No worker can serve {{ $labels.model }} in group {{ $labels.routing_group }}
          description: Its requests are refused. `kvatlas status` shows why each worker is out.

      - alert: KvatlasProxyErrors
        expr: |
          sum by (job) (rate(kvatlas_proxy_requests_total{status=~"5.."}[5m]))
            / sum by (job) (rate(kvatlas_proxy_requests_total[5m])) > 0.02
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of proxied requests fail"
          description: The engines answer with errors, or none can be reached. `kvatlas status` shows their health.

      - alert: KvatlasRefusingConnections
        expr: rate(kvatlas_http_refused_connections_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is at its limit of connections"
          description: Raise --max-connections, or add replicas.

      - alert: KvatlasBrokerUnreachable
        expr: kvatlas_broker_connected == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot reach its NATS broker"
          description: It routes on the last known state, so the hit rate will fall. Check the broker and the credentials.

      - alert: KvatlasProblem
        expr: |
          max by (job, code) (count by (job, instance, code) (
            kvatlas_problem{severity="warning", code!~"broker_unreachable|caches_too_small|ejected"}))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: kvatlas reports {{ $labels.code }} in {{ $value }} places
          description: "`kvatlas status` and the dashboard give the workers, the cause and the remedy."

  # The limits on latency suit chat. Set them to what your service promises. They need a request every ten seconds.
  - name: kvatlas-requests
    rules:
      - alert: KvatlasWorkerEjected
        # A worker that keeps failing is let back in now and then, so look at the last five minutes as a whole.
        expr: max by (job, model, worker) (max_over_time(kvatlas_problem{code="ejected"}[5m]))
        for: 6m
        labels: {severity: warning}
        annotations:
          summary: Worker {{ $labels.worker }} of {{ $labels.model }} is ejected
          description: It failed requests that other workers served. `kvatlas status` shows its last error.

      - alert: KvatlasWorkerErrors
        expr: |
          sum by (job, model, worker) (rate(kvatlas_worker_errors_total{cause!~"rejected|router"}[5m])) > 0.1
            unless on (job, model, worker) max_over_time(kvatlas_problem{code=~"ejected|unhealthy"}[5m])
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Worker {{ $labels.worker }} of {{ $labels.model }} keeps failing requests
          description: Retries may hide this from clients. `kvatlas status` shows its last error.

      - alert: KvatlasSlowFirstToken
        expr: |
          histogram_quantile(0.9, sum by (job, model, le) (rate(kvatlas_proxy_time_to_first_token_seconds_bucket[5m]))) > 10
            and sum by (job, model) (rate(kvatlas_proxy_time_to_first_token_seconds_count[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A tenth of the requests for {{ $labels.model }} wait over 10 s for their first token
          description: The dashboard's finished requests show whether misses, retries or busy workers are the cause.

      - alert: KvatlasRequestsWait
        expr: max by (job, model) (kvatlas_queue_oldest_seconds) > 60
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Requests for {{ $labels.model }} wait over a minute in the router's queue
          description: The fleet is too small for its traffic. kvatlas_workers_needed says how large it should be.

      - alert: KvatlasSlowOutput
        expr: |
          histogram_quantile(0.9, sum by (job, model, le) (rate(kvatlas_proxy_time_per_output_token_seconds_bucket[5m]))) > 0.25
            and sum by (job, model) (rate(kvatlas_proxy_time_per_output_token_seconds_count[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A tenth of the streams of {{ $labels.model }} get under 4 tokens a second
          description: The workers run too many requests at once. Add workers.

      - alert: KvatlasSlowRouting
        expr: |
          histogram_quantile(0.9, sum by (job, instance, le) (rate(kvatlas_proxy_routing_seconds_bucket[5m]))) > 0.1
            and sum by (job, instance) (rate(kvatlas_proxy_routing_seconds_count[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} takes over 100 ms to route a tenth of its requests"
          description: It is short of CPU time. Give it more cores and --threads, or add replicas.

  - name: kvatlas-index
    rules:
      - alert: KvatlasWorkerStuckRecovering
        expr: max by (job, model, worker) (kvatlas_worker_state{state="recovering"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The index cannot catch up with worker {{ $labels.worker }}
          description: Its scores are stale. Check its replay socket, or the broker's permissions for snapshots.

      - alert: KvatlasIndexOftenWrong
        expr: max by (job, model, worker) (increase(kvatlas_worker_digest_mismatches_total[30m])) > 3
        labels: {severity: warning}
        annotations:
          summary: The index keeps differing from worker {{ $labels.worker }}
          description: Each difference was repaired. Look for two workers with one id; otherwise report it, with a `kvatlas record` log.

      - alert: KvatlasIndexNearLimit
        expr: kvatlas_index_bytes / kvatlas_index_limit_bytes > 0.85
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The index of {{ $labels.instance }} uses {{ $value | humanizePercentage }} of its memory limit
          description: At the limit it forgets the coldest blocks. Raise --max-index-bytes, or split the models over replicas.

  # These need 100 prompt tokens a second, so that a few requests to an idle model wake nobody.
  - name: kvatlas-hits
    rules:
      - alert: KvatlasHitRateFell
        expr: |
          (sum by (job, model) (rate(kvatlas_cached_tokens_total[10m]))
            / (sum by (job, model) (rate(kvatlas_prompt_tokens_total[10m])) > 100))
          < 0.7 *
          (sum by (job, model) (rate(kvatlas_cached_tokens_total[6h] offset 30m))
            / sum by (job, model) (rate(kvatlas_prompt_tokens_total[6h] offset 30m)) > 0.1)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The hit rate of {{ $labels.model }} fell to {{ $value | humanizePercentage }}
          description: That is under 70% of its rate over the last six hours. The dashboard shows where the tokens went.

      - alert: KvatlasAvoidableMisses
        expr: |
          sum by (job, model, cause) (rate(kvatlas_missed_tokens_total{cause!="never_seen"}[10m]))
            / on (job, model) group_left ()
          (sum by (job, model) (rate(kvatlas_prompt_tokens_total[10m])) > 100) > 0.2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the prompt tokens of {{ $labels.model }} miss as {{ $labels.cause }}"
          description: >-
            {{ if eq $labels.cause "evicted" }}Add cache: more workers, or a host or disk tier.
            {{- else if eq $labels.cause "passed_over" }}The workers that hold them are too busy. Add workers.
            {{- else if eq $labels.cause "tokens_unavailable" }}Check /tokenize on the workers, or --tokenizer-url.
            {{- else }}Events are not arriving. `kvatlas status` names the workers.{{ end }}
