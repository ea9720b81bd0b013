"""Where a node usually keeps things. Each has an option, since distributions move them."""

DEVICE_PLUGIN_DIR = "/var/lib/kubelet/device-plugins"  # does not follow the kubelet's --root-dir
CDI_DIR = "/var/run/cdi"
FEATURE_FILE = "/etc/kubernetes/node-feature-discovery/features.d/intel-gpu-resources.txt"
