{{- if not .Values.postgres.existingSecret }}
{{- $component := list . "postgres" }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "tunefleet.metadata" $component | nindent 2 }}
spec:
  serviceName: {{ include "tunefleet.name" . }}-postgres
  selector:
    matchLabels:
      {{- include "tunefleet.selector" $component | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "tunefleet.selector" $component | nindent 8 }}
    spec:
      {{- include "tunefleet.pod" (list . 999) | nindent 6 }}
      volumes:
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}}
      containers:
        - name: postgres
          image: {{ .Values.postgres.image | quote }}
          args: [postgres, -c, max_connections=300]
          {{- include "tunefleet.restricted" . | nindent 10 }}
          resources: {{ toJson .Values.postgres.resources }}
          env:
            - {name: POSTGRES_USER, value: tunefleet}
            # Below the mount point, which is not empty and belongs to root.
            - {name: PGDATA, value: /var/lib/postgresql/data/tunefleet}
            - name: POSTGRES_PASSWORD
              valueFrom:
                secretKeyRef:
                  {{- include "tunefleet.secretRef" (list . "postgres-password") | nindent 18 }}
          ports:
            - containerPort: 5432
          readinessProbe:
            exec:
              command: [pg_isready, --host, 127.0.0.1, --username, tunefleet]
            timeoutSeconds: 5
          volumeMounts:
            - {name: data, mountPath: /var/lib/postgresql/data}
            - {name: tmp, mountPath: /tmp}
            - {name: tmp, mountPath: /var/run/postgresql}
            - {name: shm, mountPath: /dev/shm}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.postgres.storageClass }}
        storageClassName: {{ . | quote }}
        {{- end }}
        resources:
          requests:
            storage: {{ .Values.postgres.storage }}
---
{{ include "tunefleet.service" (list . "postgres" 5432) }}
{{- end }}
