{{- define "changeover.labels" -}}
app.kubernetes.io/name: changeover
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{/* The namespaces to act in, with commas between. Empty for all. */}}
{{- define "changeover.namespaces" -}}
{{- if not .Values.allNamespaces }}{{ join "," (.Values.namespaces | default (list .Release.Namespace)) }}{{ end }}
{{- end }}

{{/* What every pod of ours has. Takes the root context, the account, and the command's arguments. */}}
{{- define "changeover.pod" -}}
{{- $values := .root.Values -}}
serviceAccountName: {{ .account }}
{{- /* No UID: the image names one that is not root, and OpenShift assigns its own. */}}
securityContext:
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}
enableServiceLinks: false
imagePullSecrets: {{ toJson $values.imagePullSecrets }}
nodeSelector: {{ toJson $values.nodeSelector }}
tolerations: {{ toJson $values.tolerations }}
priorityClassName: {{ quote $values.priorityClassName }}
containers:
  - name: changeover
    image: {{ required "set image to one built from deploy/Dockerfile" $values.image | quote }}
    command: {{ toJson $values.command }}
    args: {{ toJson .args }}
    env:
      - {name: CHANGEOVER_NAMESPACES, value: {{ include "changeover.namespaces" .root | quote }}}
      - {name: CHANGEOVER_GUARD_CAP, value: {{ quote $values.guardCap }}}
      - {name: CHANGEOVER_DRAIN_CAP, value: {{ quote $values.drainCap }}}
      - {name: CHANGEOVER_TASK_QUEUE, value: {{ quote $values.temporal.taskQueue }}}
    {{- $memory := printf "%dMi" (add 512 (mul 6 (len ($values.namespaces | default list)))) }}
    resources: {{ merge (deepCopy ($values.resources | default dict)) (dict "limits" (dict "memory" $memory)) | toJson }}
    securityContext:
      allowPrivilegeEscalation: false
      readOnlyRootFilesystem: true
      capabilities: {drop: [ALL]}
{{- end }}

{{/* A Job that runs `changeover release`. Takes the root context, the account, and the flag. */}}
{{- define "changeover.release" -}}
backoffLimit: 0
# A teardown that is stuck must not pile these up. The next run takes it over.
activeDeadlineSeconds: 900
template:
  metadata:
    labels:
      {{- include "changeover.labels" .root | nindent 6 }}
      app.kubernetes.io/component: release
  spec:
    restartPolicy: Never
    {{- $args := concat (list "release" .flag) (ternary (list "-A") list .root.Values.allNamespaces) }}
    {{- include "changeover.pod" (dict "root" .root "account" .account "args" $args) | nindent 4 }}
{{- end }}

{{/* An account with our rights. Takes the root context, the account, and annotations. */}}
{{- define "changeover.access" -}}
{{- $root := .root }}
{{- $name := printf "%s-%s" .root.Release.Namespace .account }}
{{- $scopes := include "changeover.namespaces" .root | splitList "," | compact }}
{{- $rules := .root.Files.Get "files/rules.yaml" | fromYaml }}
apiVersion: v1
kind: ServiceAccount
metadata: {name: {{ .account }}, namespace: {{ .root.Release.Namespace }}, annotations: {{ toJson .annotations }}}
{{- range $scope := append $scopes "" }}
{{- $kind := ternary "Role" "ClusterRole" (ne $scope "") }}
{{- $metadata := dict "name" $name "annotations" $.annotations }}
{{- if $scope }}{{ $_ := set $metadata "namespace" $scope }}{{ end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {{ toJson $metadata }}
rules:
  {{- $granted := $rules.namespaced }}
  {{- if not $scope }}{{ $granted = concat $rules.clusterWide (ternary $rules.namespaced list $root.Values.allNamespaces) }}{{ end }}
  {{- if and (not $scope) $root.Values.nodes }}{{ $granted = concat $granted $rules.nodes }}{{ end }}
  {{- toYaml $granted | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{ toJson $metadata }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $name }}}
subjects: [{kind: ServiceAccount, name: {{ $.account }}, namespace: {{ $root.Release.Namespace }}}]
{{- end }}
{{- end }}
