# Half a GPU each:
#   closeknit plan examples/gpu-tiles.yaml --config examples/gpu-sharing.yaml --root sample:server
apiVersion: v1
kind: Pod
metadata:
  name: halves
spec:
  containers:
    - name: left
      image: example.com/infer:1
      resources:
        limits: &half
          gpu.intel.com/i915: 1
          gpu.intel.com/millicores: 500
          gpu.intel.com/memory.max: 64Gi
          gpu.intel.com/tiles: 1
    - name: right
      image: example.com/infer:1
      resources:
        limits: *half
