# For the Prometheus operator: scrape the driver of deploy/rayjob.yaml.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: raysample
spec:
  selector:
    matchLabels:
      raysample/role: driver
  podMetricsEndpoints:
    - port: raysample
      interval: 15s
