# Three GPUs, on a machine that has two on each NUMA node:
#   closeknit explain examples/gpu-job.yaml --root sample:server
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: train
          image: example.com/train:1
          resources:
            limits: {gpu.intel.com/i915: 3, cpu: 8, memory: 64Gi}
