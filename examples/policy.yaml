# A plain CPU policy that keeps a pod's containers together:
#   closeknit plan examples/pipeline.yaml --config examples/policy.yaml --root sample:server
apiVersion: config.nri/v1alpha1
kind: TopologyAwarePolicy
metadata:
  name: default
spec:
  reservedResources: {cpu: "cpuset:0,32"}
  colocatePods: true
