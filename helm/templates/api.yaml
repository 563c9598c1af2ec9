{{/*
The migration runs before each API pod, not in a hook: a hook would start before the built-in
PostgreSQL on a first install. It takes a lock, and the other services wait for its schema.
*/}}
{{- $migrate := list "migrate" "--wait" "600" }}
{{- range .Values.measurePools }}
{{- $migrate = concat $migrate (list "--declare" (printf "%s:%s" .kind .deviceClass)) }}
{{- end }}
{{ include "tunefleet.deployment" (dict
  "root" . "component" "api" "values" .Values.api "resources" .Values.api.resources
  "command" (list "api") "initCommand" $migrate
  "secrets" (list "database-url" "broker-url" "admin-token")
  "port" 8000 "livePath" "/healthz" "readyPath" "/readyz") }}
---
{{ include "tunefleet.service" (list . "api" 8000) }}
