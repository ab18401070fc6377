# Two slices of v5e-256 on GKE, which needs the JobSet controller and a node pool for each slice.
# Set IMAGE and BUCKET, and run: kubectl apply --filename launch/jobset.yaml
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: lbm
  annotations:
    alpha.jobset.sigs.k8s.io/exclusive-topology: cloud.google.com/gke-nodepool # Each job is one whole slice.
spec:
  failurePolicy:
    maxRestarts: 50 # After a crash or a preemption, every host starts again from the last checkpoint.
    rules:
      - name: mistake
        action: FailJobSet
        onJobFailureReasons: [PodFailurePolicy]
  replicatedJobs:
    - name: slice
      replicas: 2 # Slices.
      template:
        spec:
          parallelism: 64 # The hosts of a slice, each with four chips.
          completions: 64
          completionMode: Indexed
          backoffLimit: 0
          podFailurePolicy:
            rules: # Status 2 is a mistake in the command, which no restart cures.
              - action: FailJob
                onExitCodes: {containerName: lbm, operator: In, values: [2]}
          template:
            spec:
              restartPolicy: Never
              serviceAccountName: lbm # It needs access to the bucket, through Workload Identity.
              terminationGracePeriodSeconds: 120 # To save a checkpoint after SIGTERM.
              nodeSelector:
                cloud.google.com/gke-tpu-accelerator: tpu-v5-lite-podslice
                cloud.google.com/gke-tpu-topology: 16x16
              containers:
                - name: lbm
                  image: IMAGE
                  args:
                    - train
                    - lbm_450m
                    - --data-root=gs://BUCKET/datasets
                    - --workdir=gs://BUCKET/runs/lbm_450m
                    - --coordinator=auto
                  env:
                    - {name: LBM_PLATFORM, value: tpu}
                    - {name: LBM_CACHE, value: "gs://BUCKET/cache"}
                  envFrom: # HF_TOKEN and WANDB_API_KEY, if there is such a secret.
                    - secretRef: {name: lbm-tokens, optional: true}
                  ports:
                    - {containerPort: 8471, protocol: TCP} # Within a slice.
                    - {containerPort: 8080, protocol: TCP} # Between slices.
                    - {containerPort: 8482, protocol: TCP} # JAX's coordinator.
                  resources:
                    limits: {google.com/tpu: "4"}
                  volumeMounts:
                    - {name: batches, mountPath: /dev/shm}
              volumes:
                - name: batches # The loader's workers need more than a container's 64 MB.
                  emptyDir: {medium: Memory}
