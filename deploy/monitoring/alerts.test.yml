# promtool test rules alerts.test.yml
rule_files:
  - alerts.yml
evaluation_interval: 30s

# In each test, the runs that raise no alert are as much the point as those that do.
tests:
  - interval: 30s
    input_series:
      - { series: 'raysample_steps_total{run="busy"}', values: 0+1000x40 }
      - { series: 'raysample_steps_total{run="stuck"}', values: 0+1000x10 10000x30 }
      - { series: 'raysample_steps_total{run="ended"}', values: 0+1000x10 10000x4 stale }
      - { series: 'raysample_steps_total{run="slow to start"}', values: 0x4 0+1000x36 }
    alert_rule_test:
      - { alertname: RaysampleStalled, eval_time: 4m }
      - alertname: RaysampleStalled
        eval_time: 11m
        exp_alerts:
          - exp_labels: { run: stuck, severity: critical }
            exp_annotations: { summary: stuck has merged no steps for minutes }

  - interval: 30s
    input_series:
      - { series: 'raysample_restarts_total{run="one loss"}', values: 0x10 1x30 }
      - { series: 'raysample_restarts_total{run="dying"}', values: 0+1x40 }
      - { series: 'raysample_actors{run="one loss"}', values: 8x10 4x2 8x28 }
      - { series: 'raysample_wanted_actors{run="one loss"}', values: 8x40 }
      - { series: 'raysample_actors{run="short"}', values: 8x10 4x30 }
      - { series: 'raysample_wanted_actors{run="short"}', values: 8x40 }
    alert_rule_test:
      - alertname: RaysampleLosingActors
        eval_time: 12m
        exp_alerts:
          - exp_labels: { run: dying, severity: warning }
            exp_annotations: { summary: "dying keeps replacing actors, or lacks over a tenth of them" }
          - exp_labels: { run: short, severity: warning }
            exp_annotations: { summary: "short keeps replacing actors, or lacks over a tenth of them" }

  - interval: 30s
    input_series:
      - { series: 'raysample_checkpoint_age_seconds{run="hourly"}', values: 0+30x40 }
      - { series: 'raysample_checkpoint_interval_seconds{run="hourly"}', values: 3600x40 }
      - { series: 'raysample_checkpoint_age_seconds{run="late"}', values: 0+30x40 }
      - { series: 'raysample_checkpoint_interval_seconds{run="late"}', values: 30x40 }
    alert_rule_test:
      - { alertname: RaysampleCheckpointOverdue, eval_time: 2m }
      - alertname: RaysampleCheckpointOverdue
        eval_time: 6m
        exp_alerts:
          - exp_labels: { run: late, severity: critical }
            exp_annotations: { summary: late has missed three checkpoints }

  - interval: 30s
    input_series:
      - { series: 'raysample_shortest_chunk_seconds{run="crowded"}', values: 8x40 }
      - { series: 'raysample_shortest_chunk_seconds{run="easy"}', values: 2x40 }
      - { series: 'raysample_merge_seconds_total{run="easy"}', values: 0+9x40 }
      - { series: 'raysample_fit_seconds_total{run="easy"}', values: 0+3x40 }
      - { series: 'raysample_assessment_seconds_total{run="easy"}', values: 0+1x40 }
      - { series: 'raysample_merge_seconds_total{run="large"}', values: 0+9x40 }
      - { series: 'raysample_fit_seconds_total{run="large"}', values: 0+15x40 }
      - { series: 'raysample_assessment_seconds_total{run="large"}', values: 0+5x40 }
    alert_rule_test:
      - alertname: RaysampleServerSaturated
        eval_time: 10m
        exp_alerts:
          - exp_labels: { run: crowded, severity: warning }
            exp_annotations:
              summary: The bias server of crowded cannot keep up; use fewer actors with more threads, or fewer bins
          - exp_labels: { run: large, severity: warning }
            exp_annotations:
              summary: The bias server of large cannot keep up; use fewer actors with more threads, or fewer bins

  - interval: 30s
    input_series:
      - { series: 'up{job="raysample", instance="127.0.0.1:9464"}', values: 0x20 }
      - { series: 'up{job="raysample-announced", instance="node1:4000"}', values: 1x4 0x16 }
      - { series: 'up{job="raysample-announced", instance="node2:4000"}', values: 1x4 0 stale }
    alert_rule_test:
      - alertname: RaysampleLost
        eval_time: 6m
        exp_alerts:
          - exp_labels: { job: raysample-announced, instance: "node1:4000", severity: critical }
            exp_annotations: { summary: "The driver at node1:4000 has died, or cannot be reached" }
