# The model server on KubeRay 1.6 or later: kubectl apply -f deploy/ray-service.yaml
# docs/guides/run-on-kubernetes.md describes the values to fill in. This file has not been run on Kubernetes.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: tumorboard
spec:
  serveConfigV2: |
    http_options: {host: 0.0.0.0, port: 8000}
    applications:
      - name: tumorboard
        import_path: tumorboard.serving.deployment:build_application_from_config
        args: # also accepts any other server setting
          model: production
          storage: /shared/runs
          max_replicas: 2 # one for each worker; the workers may not be up yet when the server counts them
  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {num-cpus: "0", num-gpus: "0"}
      template:
        spec:
          containers:
            - name: head
              image: &image CHANGE-ME/tumorboard:0.3.0
              envFrom: &keys
                - secretRef: {name: tumorboard-keys} # TUMORBOARD_API_KEY, and any other key
              resources:
                limits: {cpu: "4", memory: 8Gi}
              volumeMounts: &mounts
                - {name: shared, mountPath: /shared}
          volumes: &volumes
            - name: shared
              persistentVolumeClaim: {claimName: tumorboard} # its access mode must be ReadWriteMany
    workerGroupSpecs:
      - groupName: cpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: *image
                envFrom: *keys
                resources:
                  limits: {cpu: "4", memory: 8Gi}
                volumeMounts: *mounts
            volumes: *volumes
