# One run on Kubernetes, with the KubeRay operator: `kubectl apply -f deploy/rayjob.yaml`.
# Change what is marked CHANGE. See docs/clusters.md. This file has never met a real cluster.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: allsky
spec:
  # The name makes a retry resume, on a new cluster if the head was lost.
  entrypoint: >-
    allsky train svtoa-base run.name=base cluster.workers=8-64
    data.store=s3://CHANGE/modis.zarr run.storage=s3://CHANGE/runs
  backoffLimit: 10
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions: {mode: token}  # Ray starts only with a token; this needs KubeRay 1.5.1
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 300
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
        # Tells allsky how far the workers below may grow.
        resources: '"{\"allsky_max_gpus\": 64, \"allsky_max_cpus\": 512}"'
      template:
        spec:
          restartPolicy: Never
          serviceAccountName: &account allsky  # CHANGE: one that may read and write the bucket
          containers:
            - name: head
              image: &image CHANGE/allsky:0.1.0  # built from the Dockerfile
              env:
                - {name: MLFLOW_TRACKING_URI, value: "http://CHANGE:5000"}
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
                - {name: RAY_JOB_STOP_WAIT_TIME_S, value: "300"}
              resources:
                requests: &head {cpu: "4", memory: 16Gi}
                limits: *head
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            restartPolicy: Never
            serviceAccountName: *account
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: worker
                image: *image
                env:
                  - {name: RAY_worker_niceness, value: "0"}
                resources:
                  requests: &worker {cpu: "64", memory: 512Gi, nvidia.com/gpu: "8"}
                  limits: *worker
