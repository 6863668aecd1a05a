# Removes every finalizer and gate once the workers are gone and cannot put one back. By then so is their account, hence another.
{{- $account := printf "%s-uninstall" .Release.Name }}
{{- $hook := dict "helm.sh/hook" "post-delete" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
{{ include "changeover.access" (dict "root" . "account" $account "annotations" $hook) }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $account }}
  annotations: {{ merge (dict "helm.sh/hook-weight" "1") $hook | toJson }}
spec:
  {{- include "changeover.release" (dict "root" . "account" $account "flag" "--all") | nindent 2 }}
