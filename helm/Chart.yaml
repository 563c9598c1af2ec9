apiVersion: v2
name: tunefleet
description: A distributed tuning cluster for Apache TVM
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.27.0-0"
