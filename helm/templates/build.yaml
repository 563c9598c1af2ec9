{{ include "tunefleet.deployment" (dict
  "root" . "component" "build" "values" .Values.build "resources" .Values.build.resources
  "command" (list "worker" "build") "secrets" (list "database-url" "broker-url") "scaled" true) }}
