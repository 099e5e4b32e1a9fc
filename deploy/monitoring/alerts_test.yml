# For `promtool test rules`. Each alert is shown quiet, then firing.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: the service is down only once its last replica is gone
    interval: 1m
    input_series:
      - {series: 'kvatlas_ready{job="kv", instance="a"}', values: 1x5 0x30}
      - {series: 'kvatlas_ready{job="kv", instance="b"}', values: 1x15 stale}
    alert_rule_test:
      - {eval_time: 15m, alertname: KvatlasDown}
      - eval_time: 20m
        alertname: KvatlasDown
        exp_alerts:
          - exp_labels: {job: kv, severity: critical}
            exp_annotations:
              summary: No replica of kv is ready
              description: Check the replicas' logs, and that Prometheus can read /metrics.

  - name: a model whose last worker has left
    interval: 1m
    input_series:
      - {series: 'kvatlas_worker_in_service{job="kv", model="m", routing_group="default", worker="1"}', values: 1 0x30}
      - {series: 'kvatlas_worker_in_service{job="kv", model="m", routing_group="default", worker="2"}', values: 1x10 stale}
    alert_rule_test:
      - {eval_time: 10m, alertname: KvatlasNoWorkerInService}
      - eval_time: 13m
        alertname: KvatlasNoWorkerInService
        exp_alerts:
          - exp_labels: {job: kv, model: m, routing_group: default, severity: critical}
            exp_annotations:
              summary: No worker can serve m in group default
              description: Its requests are refused. `kvatlas status` shows why each worker is out.

  - name: clients' mistakes are not proxy errors
    interval: 1m
    input_series:
      - {series: 'kvatlas_proxy_requests_total{job="kv", status="200"}', values: 0+50x30}
      - {series: 'kvatlas_proxy_requests_total{job="kv", status="400"}', values: 0+40x30}
      - {series: 'kvatlas_proxy_requests_total{job="kv", status="503"}', values: 0x15 10+10x14}
    alert_rule_test:
      - {eval_time: 15m, alertname: KvatlasProxyErrors}
      - eval_time: 28m
        alertname: KvatlasProxyErrors
        exp_alerts:
          - exp_labels: {job: kv, severity: critical}
            exp_annotations:
              summary: 10% of proxied requests fail
              description: The engines answer with errors, or none can be reached. `kvatlas status` shows their health.

  - name: a replica's own troubles count only when they last
    interval: 1m
    input_series:
      - {series: 'kvatlas_http_refused_connections_total{instance="a"}', values: 0 9x19 10+5x20}
      - {series: 'kvatlas_broker_connected{instance="a"}', values: 1x10 0 1x8 0x20}
      - {series: 'kvatlas_index_bytes{instance="a"}', values: 80x20 90x20}
      - {series: 'kvatlas_index_limit_bytes{instance="a"}', values: 100x41}
    alert_rule_test:
      - {eval_time: 11m, alertname: KvatlasRefusingConnections}
      - {eval_time: 11m, alertname: KvatlasBrokerUnreachable}
      - {eval_time: 11m, alertname: KvatlasIndexNearLimit}
      - eval_time: 35m
        alertname: KvatlasRefusingConnections
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: a is at its limit of connections
              description: Raise --max-connections, or add replicas.
      - eval_time: 35m
        alertname: KvatlasBrokerUnreachable
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: a cannot reach its NATS broker
              description: It routes on the last known state, so the hit rate will fall. Check the broker and the credentials.
      - eval_time: 35m
        alertname: KvatlasIndexNearLimit
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: The index of a uses 90% of its memory limit
              description: At the limit it forgets the coldest blocks. Raise --max-index-bytes, or split the models over replicas.

  - name: one alert for a problem of many workers and replicas, and none for a notice
    interval: 1m
    input_series:
      - {series: 'kvatlas_problem{instance="a", worker="1", code="no_events", severity="warning"}', values: 1x20}
      - {series: 'kvatlas_problem{instance="a", worker="2", code="no_events", severity="warning"}', values: 1x20}
      - {series: 'kvatlas_problem{instance="b", worker="2", code="no_events", severity="warning"}', values: 1x20}
      - {series: 'kvatlas_problem{instance="a", worker="3", code="no_feed", severity="notice"}', values: 1x20}
    alert_rule_test:
      - {eval_time: 5m, alertname: KvatlasProblem}
      - eval_time: 15m
        alertname: KvatlasProblem
        exp_alerts:
          - exp_labels: {code: no_events, severity: warning}
            exp_annotations:
              summary: kvatlas reports no_events in 2 places
              description: "`kvatlas status` and the dashboard give the workers, the cause and the remedy."

  - name: one repair is routine
    interval: 1m
    input_series:
      - {series: 'kvatlas_worker_state{worker="1", state="recovering"}', values: 0x9 1 0x9 1x20}
      - {series: 'kvatlas_worker_digest_mismatches_total{worker="1"}', values: 0x9 1x10 2+1x20}
    alert_rule_test:
      - {eval_time: 10m, alertname: KvatlasWorkerStuckRecovering}
      - {eval_time: 15m, alertname: KvatlasIndexOftenWrong}
      - eval_time: 30m
        alertname: KvatlasWorkerStuckRecovering
        exp_alerts:
          - exp_labels: {worker: "1", severity: warning}
            exp_annotations:
              summary: The index cannot catch up with worker 1
              description: Its scores are stale. Check its replay socket, or the broker's permissions for snapshots.
      - eval_time: 30m
        alertname: KvatlasIndexOftenWrong
        exp_alerts:
          - exp_labels: {worker: "1", severity: warning}
            exp_annotations:
              summary: The index keeps differing from worker 1
              description: Each difference was repaired. Look for two workers with one id; otherwise report it, with a `kvatlas record` log.

  - name: the hit rate falls from 60% to 35% by eviction, and an idle model's does not matter
    interval: 1m
    input_series:
      - {series: 'kvatlas_prompt_tokens_total{model="m"}', values: 0+100000x160}
      - {series: 'kvatlas_cached_tokens_total{model="m"}', values: 0+60000x120 7235000+35000x39}
      - {series: 'kvatlas_missed_tokens_total{model="m", cause="never_seen"}', values: 0+40000x160}
      - {series: 'kvatlas_missed_tokens_total{model="m", cause="evicted"}', values: 0x120 25000+25000x39}
      - {series: 'kvatlas_prompt_tokens_total{model="idle"}', values: 0+100x160}
      - {series: 'kvatlas_cached_tokens_total{model="idle"}', values: 0+60x120 7200x39}
      - {series: 'kvatlas_missed_tokens_total{model="idle", cause="evicted"}', values: 0x120 60+60x39}
    alert_rule_test:
      - {eval_time: 120m, alertname: KvatlasHitRateFell}
      - {eval_time: 120m, alertname: KvatlasAvoidableMisses}
      - eval_time: 150m
        alertname: KvatlasHitRateFell
        exp_alerts:
          - exp_labels: {model: m, severity: warning}
            exp_annotations:
              summary: The hit rate of m fell to 35%
              description: That is under 70% of its rate over the last six hours. The dashboard shows where the tokens went.
      - eval_time: 150m
        alertname: KvatlasAvoidableMisses
        exp_alerts:
          - exp_labels: {model: m, cause: evicted, severity: warning}
            exp_annotations:
              summary: 25% of the prompt tokens of m miss as evicted
              description: "Add cache: more workers, or a host or disk tier."

  - name: a failing worker raises one alert, and clients' mistakes raise none
    interval: 1m
    input_series:
      - {series: 'kvatlas_problem{job="kv", model="m", worker="a", code="ejected", severity="warning"}', values: _x10 1 1 stale 1x30}
      - {series: 'kvatlas_worker_errors_total{job="kv", model="m", worker="a", cause="server_error"}', values: 0x10 60+60x30}
      - {series: 'kvatlas_worker_errors_total{job="kv", model="m", worker="b", cause="closed"}', values: 0x10 60+60x30}
      - {series: 'kvatlas_worker_errors_total{job="kv", model="m", worker="c", cause="rejected"}', values: 0+60x40}
    alert_rule_test:
      - {eval_time: 30m, alertname: KvatlasProblem}
      - {eval_time: 12m, alertname: KvatlasWorkerEjected}
      - eval_time: 17m
        alertname: KvatlasWorkerEjected
        exp_alerts:
          - exp_labels: {job: kv, model: m, worker: a, severity: warning}
            exp_annotations:
              summary: Worker a of m is ejected
              description: It failed requests that other workers served. `kvatlas status` shows its last error.
      - {eval_time: 15m, alertname: KvatlasWorkerErrors}
      - eval_time: 30m
        alertname: KvatlasWorkerErrors
        exp_alerts:
          - exp_labels: {job: kv, model: m, worker: b, severity: warning}
            exp_annotations:
              summary: Worker b of m keeps failing requests
              description: Retries may hide this from clients. `kvatlas status` shows its last error.

  - name: a queue that stays long
    interval: 1m
    input_series:
      - {series: 'kvatlas_queue_oldest_seconds{job="kv", model="m"}', values: 0x5 90x3 5x5 90x15}
    alert_rule_test:
      - {eval_time: 15m, alertname: KvatlasRequestsWait}
      - eval_time: 28m
        alertname: KvatlasRequestsWait
        exp_alerts:
          - exp_labels: {job: kv, model: m, severity: warning}
            exp_annotations:
              summary: Requests for m wait over a minute in the router's queue
              description: The fleet is too small for its traffic. kvatlas_workers_needed says how large it should be.

  - name: latencies that grow
    interval: 1m
    input_series:
      - {series: 'kvatlas_proxy_time_to_first_token_seconds_bucket{job="kv", model="m", le="1"}', values: 0+60x15 930+30x24}
      - {series: 'kvatlas_proxy_time_to_first_token_seconds_bucket{job="kv", model="m", le="25"}', values: 0+60x40}
      - {series: 'kvatlas_proxy_time_to_first_token_seconds_bucket{job="kv", model="m", le="+Inf"}', values: 0+60x40}
      - {series: 'kvatlas_proxy_time_to_first_token_seconds_count{job="kv", model="m"}', values: 0+60x40}
      - {series: 'kvatlas_proxy_time_per_output_token_seconds_bucket{job="kv", model="m", le="0.04"}', values: 0+60x15 930+30x24}
      - {series: 'kvatlas_proxy_time_per_output_token_seconds_bucket{job="kv", model="m", le="0.6"}', values: 0+60x40}
      - {series: 'kvatlas_proxy_time_per_output_token_seconds_bucket{job="kv", model="m", le="+Inf"}', values: 0+60x40}
      - {series: 'kvatlas_proxy_time_per_output_token_seconds_count{job="kv", model="m"}', values: 0+60x40}
      - {series: 'kvatlas_proxy_routing_seconds_bucket{job="kv", instance="a", le="0.001"}', values: 0+60x15 930+30x24}
      - {series: 'kvatlas_proxy_routing_seconds_bucket{job="kv", instance="a", le="0.25"}', values: 0+60x40}
      - {series: 'kvatlas_proxy_routing_seconds_bucket{job="kv", instance="a", le="+Inf"}', values: 0+60x40}
      - {series: 'kvatlas_proxy_routing_seconds_count{job="kv", instance="a"}', values: 0+60x40}
    alert_rule_test:
      - {eval_time: 15m, alertname: KvatlasSlowFirstToken}
      - eval_time: 35m
        alertname: KvatlasSlowFirstToken
        exp_alerts:
          - exp_labels: {job: kv, model: m, severity: warning}
            exp_annotations:
              summary: A tenth of the requests for m wait over 10 s for their first token
              description: The dashboard's finished requests show whether misses, retries or busy workers are the cause.
      - {eval_time: 15m, alertname: KvatlasSlowOutput}
      - eval_time: 35m
        alertname: KvatlasSlowOutput
        exp_alerts:
          - exp_labels: {job: kv, model: m, severity: warning}
            exp_annotations:
              summary: A tenth of the streams of m get under 4 tokens a second
              description: The workers run too many requests at once. Add workers.
      - {eval_time: 15m, alertname: KvatlasSlowRouting}
      - eval_time: 35m
        alertname: KvatlasSlowRouting
        exp_alerts:
          - exp_labels: {job: kv, instance: a, severity: warning}
            exp_annotations:
              summary: "a takes over 100 ms to route a tenth of its requests"
              description: It is short of CPU time. Give it more cores and --threads, or add replicas.
