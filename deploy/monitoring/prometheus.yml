global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # A run on this machine with --metrics-port 9464.
  - job_name: raysample
    static_configs:
      - targets: ["127.0.0.1:9464"]

  # Runs anywhere and on any port, whose RAYSAMPLE_TARGETS is this folder.
  - job_name: raysample-announced
    file_sd_configs:
      - files: ["targets/*.json"]
        refresh_interval: 15s # a network file system gives no notice of changes
    relabel_configs:
      - source_labels: [__address__]
        regex: 127\.0\.0\.1:9464 # the job above has it
        action: drop
