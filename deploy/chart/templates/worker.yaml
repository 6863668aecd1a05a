{{- $args := list "worker" "--listen=:8080" }}
{{- range .Values.clusterAliases }}{{ $args = append $args (printf "--cluster-alias=%s" .) }}{{ end }}
{{- $labels := include "changeover.labels" . | fromYaml | merge (dict "app.kubernetes.io/component" "worker") }}
apiVersion: apps/v1
kind: Deployment
metadata: {name: {{ .Release.Name }}, labels: {{ toJson $labels }}}
spec:
  replicas: {{ .Values.replicas }}
  strategy: {rollingUpdate: {maxUnavailable: 0}}
  selector: {matchLabels: {{ toJson $labels }}}
  template:
    metadata: {labels: {{ toJson $labels }}}
    spec:
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {matchLabels: {{ toJson $labels }}}
      {{- include "changeover.pod" (dict "root" . "account" .Release.Name "args" $args) | nindent 6 }}
          envFrom:
            - secretRef: {name: {{ required "set temporal.secret to a Secret with TEMPORAL_ADDRESS" .Values.temporal.secret | quote }}}
          ports: [{name: http, containerPort: 8080}]
          startupProbe: {httpGet: {path: /healthz, port: http}, periodSeconds: 2, failureThreshold: 60}
          livenessProbe: {httpGet: {path: /healthz, port: http}, timeoutSeconds: 5}
          readinessProbe: {httpGet: {path: /readyz, port: http}, timeoutSeconds: 5}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: {{ .Release.Name }}}
spec:
  maxUnavailable: 1
  selector: {matchLabels: {{ toJson $labels }}}
{{- if .Values.monitoring }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {name: {{ .Release.Name }}}
spec:
  selector: {matchLabels: {{ toJson $labels }}}
  podMetricsEndpoints: [{port: http}]
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {name: {{ .Release.Name }}}
spec:
  {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
