# One run on KubeRay. Set the image, the bucket and the run's id, then:
#   kubectl create secret generic marl-harness --from-env-file=keys.env
#   kubectl apply -f scripts/cluster/rayjob.yaml
# keys.env has the AWS_ variables and WANDB_API_KEY. As a secret, they stay out of the job's metadata.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: clean-up
spec:
  entrypoint: >-
    python -m harness.train --exp clean_up --seeds 4 --wandb
    --results-dir s3://BUCKET/runs --run-id first --resume-or-start
  # A retry gets a new cluster, and goes on from the last checkpoints.
  backoffLimit: 3
  shutdownAfterJobFinishes: true
  runtimeEnvYAML: |
    env_vars:
      RAY_JOB_STOP_WAIT_TIME_S: "180"
  rayClusterSpec:
    rayVersion: "2.61.0"
    # Ray does not start without a token. KubeRay 1.5.1 or newer makes one and gives it to every pod.
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
      template:
        spec:
          containers:
            - name: head
              image: marl-harness:latest
              envFrom:
                - secretRef: {name: marl-harness}
              resources:
                requests: {cpu: "2", memory: 6Gi}
                limits: {cpu: "2", memory: 6Gi}
    workerGroupSpecs:
      - groupName: workers
        replicas: 1
        minReplicas: 1
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: marl-harness:latest
                envFrom:
                  - secretRef: {name: marl-harness}
                resources:
                  requests: {cpu: "6", memory: 8Gi}
                  limits: {cpu: "6", memory: 8Gi}
