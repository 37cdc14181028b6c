# Scrapes a monitor on this machine: prometheus --config.file=deploy/prometheus.yml
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - rules.yml

scrape_configs:
  - job_name: streammetrics
    params:
      last: [15m] # the stretch that metrics are of
    # For a monitor that has a token:
    # authorization:
    #   credentials_file: /etc/prometheus/streammetrics-token
    static_configs:
      - targets: ["127.0.0.1:8000"]
