"""The kubelet's NUMA admission: hints, their merge, and the picks of devices, CPUs and memory."""
