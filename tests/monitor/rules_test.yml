# For `promtool test rules`: the rules that do arithmetic fire for the sick model alone.
rule_files: [../../deploy/rules.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'streammetrics_events_total{model="sick", outcome="counted"}', values: 0+900x40 }
      - { series: 'streammetrics_events_total{model="sick", outcome="rejected"}', values: 0+20x40 }
      - { series: 'streammetrics_events_total{model="well", outcome="counted"}', values: 0+900x40 }
      - { series: 'streammetrics_events_total{model="well", outcome="rejected"}', values: 0+2x40 }
      - { series: 'streammetrics_feed_lag_events{model="sick"}', values: 200000+1000x40 }
      - { series: 'streammetrics_feed_lag_events{model="well"}', values: 900000-1000x40 }
      - { series: 'streammetrics_feed_arrival_timestamp_seconds{model="sick"}', values: 0+0x40 }
      - { series: 'streammetrics_feed_arrival_timestamp_seconds{model="well"}', values: 0+60x40 }
    promql_expr_test:
      - expr: count by (alertname, model) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - { labels: '{alertname="StreammetricsEventsNotCounted", model="sick"}', value: 1 }
          - { labels: '{alertname="StreammetricsFallingBehind", model="sick"}', value: 1 }
          - { labels: '{alertname="StreammetricsFeedSilent", model="sick"}', value: 1 }
  # A feed that never delivered, and a loss that is first seen after hours of downtime.
  - interval: 1m
    input_series:
      - { series: 'streammetrics_feed_received_events_total{model="never", feed="events"}', values: 0x200 }
      - { series: 'streammetrics_feed_received_events_total{model="new", feed="events"}', values: _x170 0x30 }
      - { series: 'streammetrics_feed_received_events_total{model="sent", feed="events"}', values: 0x200 }
      - { series: 'streammetrics_state_events_total{model="sent"}', values: 0+9x200 }
      - { series: 'streammetrics_problem{model="down", problem="lost events"}', values: _x170 1x30 }
      - { series: 'streammetrics_problem{model="typo", problem="skipped events"}', values: 1x200 }
    promql_expr_test:
      - expr: count by (alertname, model) (ALERTS{alertstate="firing"})
        eval_time: 3h
        exp_samples:
          - { labels: '{alertname="StreammetricsFeedSilent", model="never"}', value: 1 }
          - { labels: '{alertname="StreammetricsEventsLost", model="down"}', value: 1 }
          - { labels: '{alertname="StreammetricsBlind", model="typo"}', value: 1 }
