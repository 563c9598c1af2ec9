{{- with .Values.ingress }}
{{- if .enabled }}
{{- $hosts := dict "api" (required "ingress.host is needed when ingress.enabled is true" .host) }}
{{- if and .flowerHost $.Values.flower.enabled }}{{ $_ := set $hosts "flower" .flowerHost }}{{ end }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "tunefleet.metadata" (list $ "web") | nindent 2 }}
  annotations: {{ toJson .annotations }}
spec:
  {{- with .className }}
  ingressClassName: {{ . | quote }}
  {{- end }}
  {{- with .tlsSecret }}
  tls:
    - secretName: {{ . | quote }}
      hosts: {{ values $hosts | sortAlpha | toJson }}
  {{- end }}
  rules:
    {{- range $component, $host := $hosts }}
    - host: {{ $host | quote }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service:
                name: {{ include "tunefleet.name" $ }}-{{ $component }}
                port: {name: {{ $component }}}
    {{- end }}
{{- end }}
{{- end }}
