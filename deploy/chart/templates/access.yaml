{{ include "changeover.access" (dict "root" . "account" .Release.Name "annotations" dict) }}
