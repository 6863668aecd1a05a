# With Temporal or every worker down, this finishes or undoes what they left, so that no finalizer pins GPUs or quota.
apiVersion: batch/v1
kind: CronJob
metadata: {name: {{ .Release.Name }}-release}
spec:
  schedule: {{ quote .Values.releaseSchedule }}
  startingDeadlineSeconds: 120
  successfulJobsHistoryLimit: 1
  jobTemplate:
    spec:
      {{- include "changeover.release" (dict "root" . "account" .Release.Name "flag" "--expired") | nindent 6 }}
