apiVersion: v2
name: changeover
description: Suspend, resume, restart and roll out Ray and Kubeflow workloads without losing work
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
