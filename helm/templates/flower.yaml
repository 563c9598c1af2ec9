{{- if .Values.flower.enabled }}
{{ include "tunefleet.deployment" (dict
  "root" . "component" "flower" "values" (dict "replicas" 1) "resources" .Values.flower.resources
  "command" (list "flower") "secrets" (list "broker-url" "admin-token")
  "port" 5555 "livePath" "/healthcheck" "readyPath" "/healthcheck") }}
---
{{ include "tunefleet.service" (list . "flower" 5555) }}
{{- end }}
