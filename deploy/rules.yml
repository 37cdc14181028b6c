# The monitor judges the model itself, allowing for noise. These rules pass its verdict on, and
# watch what it cannot: whether it is running, keeping up and being fed.
groups:
  - name: streammetrics-model
    rules:
      - alert: StreammetricsModelAlert
        expr: streammetrics_firing_alerts > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $value }} alerts are firing for {{ $labels.model }}. Its dashboard says where."

      - alert: StreammetricsWorseThanChance
        expr: streammetrics_interval_high{figure="roc_auc"} < 0.5
        for: 15m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.model }} ranks worse than chance. Its scores or labels may be swapped."

  - name: streammetrics-feed
    rules:
      - alert: StreammetricsBlind
        expr: streammetrics_problem{problem!~"lost .*"} == 1
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.model }} has a problem: {{ $labels.problem }}. Its dashboard has the remedy."

      - alert: StreammetricsSourceDisconnected
        expr: streammetrics_feed_connected == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "The {{ $labels.feed }} of {{ $labels.model }} cannot be read."

      - alert: StreammetricsFeedSilent
        # A feed that has never delivered has no time of arrival.
        expr: >-
          time() - streammetrics_feed_arrival_timestamp_seconds{feed!="labels"} > 900
          or (
            streammetrics_feed_received_events_total{feed!="labels"} == 0
            and streammetrics_feed_received_events_total offset 15m == 0
            unless ignoring (feed) streammetrics_state_events_total > 0
          )
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.model }} has had no {{ $labels.feed }} for 15 minutes."

      - alert: StreammetricsFallingBehind
        expr: >-
          streammetrics_feed_lag_events > 1e5 and deriv(streammetrics_feed_lag_events[10m]) > 0
          or streammetrics_feed_lag_bytes > 1e8 and deriv(streammetrics_feed_lag_bytes[10m]) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "The backlog of {{ $labels.feed }} for {{ $labels.model }} is growing."

      - alert: StreammetricsEventsLost
        # It lasts until the gap is accepted. increase() would miss a loss during downtime.
        expr: streammetrics_problem{problem=~"lost .*"} == 1
        labels:
          severity: critical
        annotations:
          summary: "The source deleted events of {{ $labels.model }} before they were read."

      - alert: StreammetricsEventsNotCounted
        expr: >-
          sum without (outcome) (rate(streammetrics_events_total{outcome!="counted"}[10m]))
          > 0.01 * sum without (outcome) (rate(streammetrics_events_total[10m]))
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Over 1% of the events of {{ $labels.model }} are rejected or skipped."

      - alert: StreammetricsLabelsStalled
        expr: streammetrics_join_stalled == 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "The labels of {{ $labels.model }} have stalled, so its predictions stay pending."

  - name: streammetrics-service
    rules:
      - alert: StreammetricsDown
        expr: up{job="streammetrics"} == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "The monitor at {{ $labels.instance }} does not answer."

      - alert: StreammetricsCannotStore
        expr: streammetrics_store_writable == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "The monitor at {{ $labels.instance }} cannot store events. Its disk may be full."

      - alert: StreammetricsWebhookFailing
        expr: streammetrics_unsent_alerts > 0 and increase(streammetrics_webhook_failures_total[10m]) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value }} alerts are waiting, because the webhook does not accept them."
