{{- $name := include "baton.name" . }}
{{- $all := list . "" }}
{{- $coordinators := list . "coordinator" }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "baton.labels" $coordinators | nindent 4 }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "baton.labels" $coordinators | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.service.http }}, targetPort: http}
    - {name: grpc, port: {{ .Values.service.grpc }}, targetPort: grpc}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-internal
  labels: {{- include "baton.labels" $all | nindent 4 }}
spec:
  # Any coordinator that runs can tell a worker which leads.
  publishNotReadyAddresses: true
  selector: {{- include "baton.labels" $coordinators | nindent 4 }}
  ports:
    - {name: internal, port: 50052, targetPort: internal}
{{- if .Values.networkPolicy.enabled }}
---
# Workers listen on ports that the system picks, and so does NCCL.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}-internal
  labels: {{- include "baton.labels" $all | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "baton.labels" $all | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "baton.labels" $all | nindent 14 }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "baton.labels" $all | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "baton.labels" $coordinators | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: http}, {port: grpc}]
      from: {{ toJson .Values.networkPolicy.clients }}
{{- end }}
{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}
  labels: {{ merge (include "baton.labels" $all | fromYaml) .Values.serviceMonitor.labels | toJson }}
spec:
  selector:
    matchLabels: {{- include "baton.labels" $coordinators | nindent 6 }}
  endpoints:
    - port: http
      {{- if .Values.secrets.requireApiKey }}
      authorization:
        credentials: {name: {{ include "baton.secret" . }}, key: api-key}
      {{- end }}
      {{- if .Values.secrets.tls }}
      scheme: https
      tlsConfig: {{ toJson .Values.serviceMonitor.tlsConfig }}
      {{- end }}
{{- end }}
