{{/* What every pod has. It takes the root context, and the user to run as. */}}
{{- define "tunefleet.pod" -}}
# A Service's variables would pass for settings, as TUNEFLEET_PORT would.
enableServiceLinks: false
automountServiceAccountToken: false
securityContext:
  runAsNonRoot: true
  runAsUser: {{ last . }}
  runAsGroup: {{ last . }}
  fsGroup: {{ last . }}
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- with (first .).Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ . | quote }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "tunefleet.restricted" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* A container of tunefleet's image. It takes root, command, secrets, resources and image. */}}
{{- define "tunefleet.container" -}}
{{- $image := .root.Values.image -}}
image: {{ .image | default (printf "%s:%s" $image.repository ($image.tag | default .root.Chart.AppVersion)) | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
command: {{ prepend .command "tunefleet" | toJson }}
{{ include "tunefleet.restricted" . }}
resources: {{ toJson .resources }}
volumeMounts:
  - {name: tmp, mountPath: /tmp}
env:
  - {name: TUNEFLEET_HOST, value: 0.0.0.0}
  - {name: TUNEFLEET_HOME, value: /tmp/home}
  - {name: TUNEFLEET_LOCK_DIR, value: /tmp/locks}
  - {name: TUNEFLEET_HEARTBEAT_FILE, value: /tmp/alive}
  - {name: TUNEFLEET_SERVER, value: "http://{{ include "tunefleet.name" .root }}-api:8000"}
  {{- with .root.Values.ingress }}
  {{- if and .enabled .flowerHost }}
  - {name: TUNEFLEET_FLOWER_URL, value: {{ printf "%s://%s" (empty .tlsSecret | ternary "http" "https") .flowerHost | quote }}}
  {{- end }}
  {{- end }}
  - name: TUNEFLEET_MACHINE
    valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
  {{- $secrets := .secrets }}
  {{- /* Every service that has both the database and the broker may handle files. */}}
  {{- if and (has "database-url" $secrets) (has "broker-url" $secrets) }}
  {{- with .root.Values.blobStore }}
  {{- if .existingSecret }}
  {{- $secrets = concat $secrets (list "blob-access-key" "blob-secret-key") }}
  {{- else if .url }}
  {{- fail "blobStore.url needs blobStore.existingSecret, with blob-access-key and blob-secret-key" }}
  {{- end }}
  {{- with .url }}
  - {name: TUNEFLEET_BLOB_URL, value: {{ quote . }}}
  {{- end }}
  {{- end }}
  {{- end }}
  {{- range $secrets }}
  - name: TUNEFLEET_{{ . | upper | replace "-" "_" }}
    valueFrom:
      secretKeyRef:
        {{- include "tunefleet.secretRef" (list $.root .) | nindent 8 }}
  {{- end }}
  {{- range $name, $value := .root.Values.settings }}
  - {name: {{ $name }}, value: {{ $value | toString | quote }}}
  {{- end }}
{{- end }}

{{/* Neither starts Python, nor depends on the database: an outage is no reason to restart. */}}
{{- define "tunefleet.liveness" -}}
{{- if .port -}}
httpGet: {path: {{ .livePath }}, port: {{ .port }}}
{{- else -}}
exec:
  command: [sh, -c, "find /tmp/alive -mmin -2 | grep -q ."]
{{- end }}
timeoutSeconds: 5
{{- end }}

{{/*
A Deployment of one service. Beside a container's arguments, it takes component and values (the
service's section), and optionally scaled, port, livePath, readyPath, initCommand and spread.
*/}}
{{- define "tunefleet.deployment" -}}
{{- $component := list .root .component -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "tunefleet.metadata" $component | nindent 2 }}
spec:
  {{- if not (and .scaled .root.Values.keda.enabled) }}
  replicas: {{ .values.replicas }}
  {{- end }}
  {{- if .spread }}
  # A new pod may need the very cores or GPU that the old one has.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  {{- end }}
  selector:
    matchLabels:
      {{- include "tunefleet.selector" $component | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "tunefleet.selector" $component | nindent 8 }}
    spec:
      {{- include "tunefleet.pod" (list .root 10001) | nindent 6 }}
      # On SIGTERM a worker finishes the batch in hand.
      terminationGracePeriodSeconds: 120
      {{- with .values.nodeSelector }}
      nodeSelector: {{ toJson . }}
      {{- end }}
      {{- with .values.tolerations }}
      tolerations: {{ toJson . }}
      {{- end }}
      {{- if .spread }}
      # Even on cores of its own, a timing shares the node's caches and memory.
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {app.kubernetes.io/name: tunefleet}
      {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
      {{- with .initCommand }}
      initContainers:
        - name: {{ first . }}
          {{- include "tunefleet.container" (dict "root" $.root "command" . "secrets" (list "database-url") "resources" $.resources) | nindent 10 }}
      {{- end }}
      containers:
        - name: {{ .component }}
          {{- include "tunefleet.container" . | nindent 10 }}
          {{- if .port }}
          ports:
            - containerPort: {{ .port }}
          readinessProbe:
            httpGet: {path: {{ .readyPath }}, port: {{ .port }}}
            timeoutSeconds: 6
          {{- end }}
          # Long enough to wait for the migration.
          startupProbe:
            {{- include "tunefleet.liveness" . | nindent 12 }}
            periodSeconds: 5
            failureThreshold: 180
          livenessProbe:
            {{- include "tunefleet.liveness" . | nindent 12 }}
            periodSeconds: 30
{{- end }}
