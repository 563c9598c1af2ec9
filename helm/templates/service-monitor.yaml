{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "tunefleet.metadata" (list . "api") | nindent 2 }}
    {{- range $name, $value := .Values.serviceMonitor.labels }}
    {{ $name | quote }}: {{ $value | quote }}
    {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "tunefleet.selector" (list . "api") | nindent 6 }}
  endpoints:
    - port: api
      path: /metrics
      authorization:
        credentials:
          {{- include "tunefleet.secretRef" (list . "admin-token") | nindent 10 }}
{{- end }}
