# A search on KubeRay 1.6 or later: kubectl apply -f deploy/ray-job.yaml. The cluster is deleted when the search ends.
# docs/guides/run-on-kubernetes.md describes the values to fill in. This file has not been run on Kubernetes.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: tumorboard-search
spec:
  entrypoint: tumorboard search --data /shared/scans/labels.csv --storage /shared/runs --name first
  backoffLimit: 2 # a retry resumes the named run
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 300
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {num-cpus: "0", num-gpus: "0"} # the head node runs only the driver
      template:
        spec:
          containers:
            - name: head
              image: &image CHANGE-ME/tumorboard:0.3.0
              resources:
                limits: {cpu: "4", memory: 16Gi}
              volumeMounts: &mounts
                - {name: shared, mountPath: /shared}
          volumes: &volumes
            - name: shared
              persistentVolumeClaim: {claimName: tumorboard} # its access mode must be ReadWriteMany
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: *image
                resources:
                  limits: {cpu: "8", memory: 32Gi, nvidia.com/gpu: "1"}
                volumeMounts: *mounts
            volumes: *volumes
