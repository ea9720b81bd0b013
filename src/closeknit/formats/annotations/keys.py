"""The keys that the CPU policy reads, for the adapters that leave all others behind."""

DOMAIN = "resource-policy.nri.io"  # somewhere in each key of a wish
STATED_RESOURCES = "noderesource.dev/resources"
MAX_WISH_KEYS = 512  # of one pod
