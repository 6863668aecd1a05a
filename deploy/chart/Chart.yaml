apiVersion: v2
name: changeover
description: Suspend, resume, restart and roll out Ray and Kubeflow workloads without losing work
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.27.0-0"
