apiVersion: v2
name: closeknit
description: Keeps a container's GPUs, CPUs and memory close together on a Kubernetes node
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
