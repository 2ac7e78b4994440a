# One run on KubeRay, with workers that the autoscaler adds as actors need them. See docs/kubernetes.md.
apiVersion: v1
kind: ConfigMap
metadata:
  name: raysample-config
data:
  config.toml: |
    seed = 1
    model = { kind = "ising", shape = [64, 64] }
    dynamics = { kind = "metropolis" }
    cv.E = { expression = "energy" }
    method = { kind = "entropic" }
    stop = { error = 0.005 }
    run = { placement_seconds = 900 }  # a new node may take minutes to come
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: raysample
spec:
  entrypoint: >-
    run-or-resume /config/config.toml s3://BUCKET/ising64 --actors 32 --metrics-host 0.0.0.0 --metrics-port 9464
  backoffLimit: 5 # each retry gets a new cluster, and goes on from the last checkpoint
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    autoscalerOptions:
      idleTimeoutSeconds: 60
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # its CPUs are for the driver and the bias server
      template:
        metadata:
          labels:
            raysample/role: driver # by which monitoring/podmonitor.yaml finds it
          annotations:
            prometheus.io/scrape: "true"
            prometheus.io/port: "9464"
        spec:
          containers:
            - name: head
              image: REGISTRY/raysample:0.1.0
              ports: # once any is listed, some versions of KubeRay leave Ray's own out of the head's service
                - { name: gcs-server, containerPort: 6379 }
                - { name: dashboard, containerPort: 8265 }
                - { name: raysample, containerPort: 9464 }
              envFrom:
                - secretRef:
                    name: raysample-s3
              resources:
                requests: { cpu: "2", memory: 8Gi }
                limits: { cpu: "2", memory: 8Gi }
              volumeMounts:
                - { name: config, mountPath: /config }
          volumes:
            - name: config
              configMap:
                name: raysample-config
    workerGroupSpecs:
      - groupName: walkers
        replicas: 0
        minReplicas: 0
        maxReplicas: 16
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: REGISTRY/raysample:0.1.0
                resources:
                  requests: { cpu: "8", memory: 6Gi }
                  limits: { cpu: "8", memory: 6Gi }
