{{- if .Values.keda.enabled }}
{{- $name := include "tunefleet.name" . }}
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  {{- include "tunefleet.metadata" (list . "database") | nindent 2 }}
spec:
  secretTargetRef:
    - parameter: connection
      {{- /* KEDA prepares its statement, which the pooler cannot carry. */}}
      {{- include "tunefleet.secretRef" (list . (ternary "direct-database-url" "database-url" .Values.pgbouncer.enabled)) | nindent 6 }}
{{- $scaled := dict "build" .Values.build }}
{{- range .Values.measurePools }}{{ $_ := set $scaled (printf "measure-%s" .name) . }}{{ end }}
{{- range $component, $values := $scaled }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "tunefleet.metadata" (list $ $component) | nindent 2 }}
spec:
  scaleTargetRef:
    name: {{ $name }}-{{ $component }}
  minReplicaCount: {{ $values.replicas }}
  maxReplicaCount: {{ max $values.replicas ($values.maxReplicas | default 1) }}
  triggers:
    - type: postgresql
      authenticationRef:
        name: {{ $name }}-database
      metadata:
        targetQueryValue: {{ $.Values.keda.trialsPerReplica | int | quote }}
        {{- /* The metric tunefleet_backlog_trials. Queues are kept shallow, so they show nothing. */}}
        query: >-
          SELECT COALESCE(SUM(GREATEST(COALESCE(trial_budget - trials_reserved, 256), 1)), 0)
          FROM jobs WHERE finished_at IS NULL
          {{- with $values.deviceClass }}
          AND EXISTS (SELECT FROM job_tasks JOIN tasks ON tasks.id = task_id
          WHERE job_id = jobs.id AND split_part(class_name, '@', 1) = '{{ . }}')
          {{- end }}
{{- end }}
{{- end }}
