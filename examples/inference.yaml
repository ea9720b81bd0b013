# One pod that needs only CPUs, and two that need a GPU. agent.yaml has the command.
apiVersion: v1
kind: Pod
metadata:
  name: solver
spec:
  containers:
    - name: main
      image: example.com/solver:1
      resources:
        limits: {cpu: 28, memory: 64Gi}
---
apiVersion: v1
kind: Pod
metadata:
  name: train
spec:
  containers:
    - name: main
      image: example.com/train:1
      resources:
        limits: {cpu: 12, memory: 64Gi, gpu.intel.com/i915: 1, gpu.intel.com/tiles: 2}
---
apiVersion: v1
kind: Pod
metadata:
  name: infer
spec:
  containers:
    - name: main
      image: example.com/infer:1
      resources:
        limits: {cpu: 4, memory: 16Gi, gpu.intel.com/i915: 1, gpu.intel.com/tiles: 1}
