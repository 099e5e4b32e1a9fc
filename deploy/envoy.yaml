# Envoy with kvatlas as its endpoint picker, outside Kubernetes. docs/picker.md has the commands.
static_resources:
  listeners:
    - address: {socket_address: {address: 127.0.0.1, port_value: 8080}}
      filter_chains:
        - filters:
            - name: http
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: inference
                # A request may wait in the router's queue for 5 minutes, and a long reply that is not streamed is silent.
                stream_idle_timeout: 1800s
                route_config:
                  virtual_hosts:
                    - name: inference
                      domains: ["*"]
                      routes:
                        - match: {safe_regex: {regex: "/v1/(chat/completions|completions|messages|responses|embeddings|models)"}}
                          # A body can be sent to the next endpoint only if Envoy has kept it.
                          request_body_buffer_limit: 67108864
                          route:
                            cluster: workers
                            timeout: 0s
                            retry_policy: {retry_on: "connect-failure,reset,5xx", num_retries: 2}
                http_filters:
                  - name: picker
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ext_proc.v3.ExternalProcessor
                      grpc_service: {envoy_grpc: {cluster_name: picker}}
                      processing_mode:
                        request_header_mode: SEND
                        request_body_mode: FULL_DUPLEX_STREAMED
                        request_trailer_mode: SEND
                        response_header_mode: SEND
                        response_body_mode: FULL_DUPLEX_STREAMED
                        response_trailer_mode: SEND
                      metadata_options:
                        forwarding_namespaces: {untyped: [envoy.lb, envoy.lb.subset_hint]}
                        receiving_namespaces: {untyped: [envoy.lb]}
                  - name: router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router

  clusters:
    - name: picker
      load_assignment:
        cluster_name: picker
        endpoints:
          - lb_endpoints:
              - endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 9002}}}
      # Each request holds a stream to its end, and by default Envoy allows only 1,024.
      circuit_breakers: &limits
        thresholds: [{max_connections: 10000, max_pending_requests: 10000, max_requests: 10000, max_retries: 1000}]
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config: {http2_protocol_options: {}}
      health_checks:
        - grpc_health_check: {service_name: readiness}
          interval: 1s
          no_traffic_interval: 1s
          timeout: 5s
          healthy_threshold: 1
          unhealthy_threshold: 1
      transport_socket:
        name: tls
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext
          common_tls_context:
            alpn_protocols: [h2]
            validation_context: {trusted_ca: {filename: ca.crt}}

    - name: workers
      load_assignment:
        cluster_name: workers
        endpoints:
          - lb_endpoints:
              - endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 8001}}}
              - endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 8002}}}
              - endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 8003}}}
              - endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 8004}}}
      circuit_breakers: *limits
      # vLLM and SGLang close a connection that has been idle for 5 seconds.
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          common_http_protocol_options: {idle_timeout: 4s}
          explicit_http_config: {http_protocol_options: {}}
      load_balancing_policy:
        policies:
          - typed_extension_config:
              name: override_host
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.load_balancing_policies.override_host.v3.OverrideHost
                override_host_sources:
                  - metadata: {key: envoy.lb, path: [{key: x-gateway-destination-endpoint}]}
                selected_host_key: {key: envoy.lb, path: [{key: x-gateway-destination-endpoint-served}]}
                fallback_policy:
                  policies:
                    - typed_extension_config:
                        name: round_robin
                        typed_config:
                          "@type": type.googleapis.com/envoy.extensions.load_balancing_policies.round_robin.v3.RoundRobin
