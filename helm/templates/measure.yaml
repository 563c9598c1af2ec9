{{- $names := list }}
{{- range .Values.measurePools }}
{{- if has .name $names }}
{{- fail (printf "two measurePools are named %s; give each a name of its own" .name) }}
{{- end }}
{{- $names = append $names .name }}
{{- /* Equal requests and limits, in whole cores, are what earns a pod cores of its own. */}}
{{- $size := dict "cpu" (toString .cores) "memory" .memory }}
{{- if eq .kind "cuda" }}
{{- $_ := set $size "nvidia.com/gpu" 1 }}
{{- end }}
---
{{ include "tunefleet.deployment" (dict
  "root" $ "component" (printf "measure-%s" .name) "values" . "image" .image
  "resources" (dict "requests" $size "limits" $size)
  "command" (list "worker" "measure" "--device" (eq .kind "cuda" | ternary "cuda:0" "cpu") "--class" .deviceClass)
  "secrets" (list "database-url" "broker-url") "scaled" true "spread" true) }}
{{- end }}
