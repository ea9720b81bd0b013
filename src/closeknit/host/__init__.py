"""The node itself: sysfs, procfs, /dev, snapshots, sample machines and files that we keep."""
