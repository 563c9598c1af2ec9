{{ include "tunefleet.deployment" (dict
  "root" . "component" "scheduler" "values" .Values.scheduler "resources" .Values.scheduler.resources
  "command" (list "scheduler") "secrets" (list "database-url" "broker-url")) }}
