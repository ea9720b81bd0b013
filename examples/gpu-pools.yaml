# Pods ask for gpu.intel.com/igpu or example.com/battlemage. Other GPUs keep their driver's name.
#   closeknit doctor --config examples/gpu-pools.yaml --root sample:mixed
gpu:
  sharedDevNum: 2
  pools:
    - name: igpu
      match: {kind: integrated}
      sharedDevNum: 10
    - name: example.com/battlemage
      match: {pciIDs: ["0xe20b", "0xe20c"]}
      distinctGPUs: true
