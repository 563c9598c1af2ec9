{{- if not .Values.redis.existingSecret }}
{{- $component := list . "redis" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "tunefleet.metadata" $component | nindent 2 }}
spec:
  # Two at once would split the queues between them.
  strategy: {type: Recreate}
  selector:
    matchLabels:
      {{- include "tunefleet.selector" $component | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "tunefleet.selector" $component | nindent 8 }}
    spec:
      {{- include "tunefleet.pod" (list . 999) | nindent 6 }}
      containers:
        - name: redis
          image: {{ .Values.redis.image | quote }}
          # It keeps nothing: the scheduler sends again whatever was lost.
          args: [redis-server, --requirepass, $(REDIS_PASSWORD), --save, ""]
          {{- include "tunefleet.restricted" . | nindent 10 }}
          resources: {{ toJson .Values.redis.resources }}
          env:
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef:
                  {{- include "tunefleet.secretRef" (list . "redis-password") | nindent 18 }}
          ports:
            - containerPort: 6379
          readinessProbe:
            tcpSocket: {port: 6379}
          livenessProbe:
            tcpSocket: {port: 6379}
            periodSeconds: 30
---
{{ include "tunefleet.service" (list . "redis" 6379) }}
{{- end }}
