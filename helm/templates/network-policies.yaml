{{- if .Values.networkPolicy.enabled }}
{{- /* Nothing may connect to the release's pods, except as the policies after this one allow. */}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "tunefleet.metadata" (list . "closed") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "tunefleet.release" . | nindent 6 }}
  policyTypes: [Ingress]
{{- $ports := dict "api" 8000 }}
{{- if .Values.flower.enabled }}{{ $_ := set $ports "flower" 5555 }}{{ end }}
{{- if not .Values.postgres.existingSecret }}{{ $_ := set $ports "postgres" 5432 }}{{ end }}
{{- if .Values.pgbouncer.enabled }}{{ $_ := set $ports "pgbouncer" 5432 }}{{ end }}
{{- if not .Values.redis.existingSecret }}{{ $_ := set $ports "redis" 6379 }}{{ end }}
{{- range $component, $port := $ports }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "tunefleet.metadata" (list $ $component) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "tunefleet.selector" (list $ $component) | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: {{ $port }}
      {{- if has $component (list "postgres" "pgbouncer" "redis") }}
      from:
        - podSelector:
            matchLabels:
              {{- include "tunefleet.release" $ | nindent 14 }}
        {{- if and (eq $component "postgres") $.Values.keda.enabled }}
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: {{ $.Values.keda.namespace | quote }}
        {{- end }}
      {{- end }}
{{- end }}
{{- end }}
