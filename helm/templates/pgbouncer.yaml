{{- if .Values.pgbouncer.enabled }}
{{- if .Values.postgres.existingSecret }}
{{- fail "pgbouncer.enabled is for the built-in PostgreSQL; put your own pooler's URL in postgres.existingSecret" }}
{{- end }}
{{- $component := list . "pgbouncer" }}
{{- $name := include "tunefleet.name" . }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "tunefleet.metadata" $component | nindent 2 }}
data:
  pgbouncer.ini: |
    [databases]
    * = host={{ $name }}-postgres

    [pgbouncer]
    listen_addr = *
    listen_port = 5432
    unix_socket_dir =
    auth_type = scram-sha-256
    auth_file = /etc/pooler/users.txt
    pool_mode = transaction
    default_pool_size = 80
    max_client_conn = 10000
    server_login_retry = 1
    tcp_keepidle = 5
    tcp_keepintvl = 2
    tcp_user_timeout = 15000
    log_connections = 0
    log_disconnections = 0
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "tunefleet.metadata" $component | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "tunefleet.selector" $component | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "tunefleet.selector" $component | nindent 8 }}
    spec:
      {{- include "tunefleet.pod" (list . 10001) | nindent 6 }}
      volumes:
        - name: settings
          projected:
            sources:
              - configMap: {name: {{ $name }}-pgbouncer}
              - secret:
                  name: {{ $name }}-secrets
                  items: [{key: pgbouncer-users, path: users.txt}]
      containers:
        - name: pgbouncer
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [/usr/sbin/pgbouncer, /etc/pooler/pgbouncer.ini]
          {{- include "tunefleet.restricted" . | nindent 10 }}
          resources: {{ toJson .Values.pgbouncer.resources }}
          volumeMounts:
            - {name: settings, mountPath: /etc/pooler}
          ports:
            - containerPort: 5432
          readinessProbe:
            tcpSocket: {port: 5432}
          livenessProbe:
            tcpSocket: {port: 5432}
            periodSeconds: 30
---
{{ include "tunefleet.service" (list . "pgbouncer" 5432) }}
{{- end }}
