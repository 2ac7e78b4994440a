groups:
  - name: raysample
    rules:
      - alert: RaysampleStalled
        expr: changes(raysample_steps_total[2m]) == 0 and raysample_steps_total
        for: 3m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.run }} has merged no steps for minutes"

      - alert: RaysampleLosingActors
        expr: increase(raysample_restarts_total[10m]) > 2.5 or raysample_actors < 0.9 * raysample_wanted_actors
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.run }} keeps replacing actors, or lacks over a tenth of them"

      - alert: RaysampleCheckpointOverdue
        expr: raysample_checkpoint_age_seconds > 3 * raysample_checkpoint_interval_seconds + 60
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.run }} has missed three checkpoints"

      # A busy server builds no queue. It asks for longer chunks, and so the walkers' bias grows old.
      - alert: RaysampleServerSaturated
        expr: >-
          raysample_shortest_chunk_seconds > 5
          or rate(raysample_merge_seconds_total[2m]) + rate(raysample_fit_seconds_total[2m])
          + rate(raysample_assessment_seconds_total[2m]) > 0.9
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The bias server of {{ $labels.run }} cannot keep up; use fewer actors with more threads, or fewer bins"

      # A run that ends in good order takes its target away.
      - alert: RaysampleLost
        expr: up{job="raysample-announced"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "The driver at {{ $labels.instance }} has died, or cannot be reached"
