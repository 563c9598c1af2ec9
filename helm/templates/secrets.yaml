{{- $name := include "tunefleet.name" . }}
{{- $stored := (lookup "v1" "Secret" .Release.Namespace (printf "%s-secrets" $name)).data | default dict }}
{{- $secrets := dict }}
{{- range list "admin-token" "postgres-password" "redis-password" }}
{{- $_ := set $secrets . (get $stored . | b64dec | default (randAlphaNum 48)) }}
{{- end }}
{{- /* With the namespace, since KEDA connects from its own. */}}
{{- $domain := printf "%s.svc" .Release.Namespace }}
{{- $_ := set $secrets "database-url" (printf "postgresql://tunefleet:%s@%s-postgres.%s/tunefleet" (get $secrets "postgres-password") $name $domain) }}
{{- if .Values.pgbouncer.enabled }}
{{- $_ := set $secrets "direct-database-url" (get $secrets "database-url") }}
{{- $_ := set $secrets "database-url" (printf "postgresql://tunefleet:%s@%s-pgbouncer.%s/tunefleet" (get $secrets "postgres-password") $name $domain) }}
{{- $_ := set $secrets "pgbouncer-users" (printf "%q %q\n" "tunefleet" (get $secrets "postgres-password")) }}
{{- end }}
{{- $_ := set $secrets "broker-url" (printf "redis://:%s@%s-redis.%s/0" (get $secrets "redis-password") $name $domain) }}
{{- if not (and .Values.adminToken.existingSecret .Values.postgres.existingSecret .Values.redis.existingSecret) }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "tunefleet.metadata" (list . "secrets") | nindent 2 }}
  annotations:
    # The database's volume outlives an uninstall, so its password must too.
    helm.sh/resource-policy: keep
data:
  {{- range $key, $value := $secrets }}
  {{ $key }}: {{ b64enc $value }}
  {{- end }}
{{- end }}
