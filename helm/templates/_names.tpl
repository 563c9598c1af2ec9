{{/* Short enough for a pool's name to follow it. */}}
{{- define "tunefleet.name" -}}
{{- $name := contains "tunefleet" .Release.Name | ternary .Release.Name (printf "tunefleet-%s" .Release.Name) | replace "." "-" -}}
{{- if gt (len $name) 30 -}}
{{- $name = printf "%s-%s" (trunc 23 $name | trimSuffix "-") (sha256sum $name | trunc 6) -}}
{{- end -}}
{{- regexMatch "^[0-9]" $name | ternary (printf "t%s" $name) $name -}}
{{- end }}

{{- define "tunefleet.release" -}}
app.kubernetes.io/name: tunefleet
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* The rest take a list: the root context, and a component's name. */}}
{{- define "tunefleet.selector" -}}
{{ include "tunefleet.release" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "tunefleet.metadata" -}}
{{- $root := first . -}}
name: {{ include "tunefleet.name" $root }}-{{ last . }}
labels:
  {{- include "tunefleet.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ $root.Release.Service }}
{{- end }}

{{/* Where a secret is kept. It takes the root context, and the secret's key. */}}
{{- define "tunefleet.secretRef" -}}
{{- $root := first . -}}
{{- $sections := dict "admin-token" "adminToken" "database-url" "postgres" "broker-url" "redis" "blob-access-key" "blobStore" "blob-secret-key" "blobStore" -}}
{{- $existing := dig (get $sections (last .)) "existingSecret" "" $root.Values.AsMap -}}
name: {{ $existing | default (printf "%s-secrets" (include "tunefleet.name" $root)) | quote }}
key: {{ last . }}
{{- end }}

{{/* It takes the root context, a component's name and its port. */}}
{{- define "tunefleet.service" -}}
apiVersion: v1
kind: Service
metadata:
  {{- include "tunefleet.metadata" (initial .) | nindent 2 }}
spec:
  selector:
    {{- include "tunefleet.selector" (initial .) | nindent 4 }}
  ports:
    - name: {{ index . 1 }}
      port: {{ last . }}
{{- end }}
