{{- $name := include "baton.name" . }}
{{- $own := list . "coordinator" }}
{{- $model := list .Values.model .Values.revision | compact | join "@" }}
{{- with lookup "apps/v1" "Deployment" .Release.Namespace (print $name "-coordinator") }}
{{- $served := index .metadata.annotations "baton/model" }}
{{- if ne $served $model }}
{{- fail (print "this release serves " $served "; install " $model " as another, and move the clients to it") }}
{{- end }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-coordinator
  labels: {{- include "baton.labels" $own | nindent 4 }}
  annotations:
    baton/model: {{ quote $model }}
spec:
  replicas: {{ .Values.coordinator.replicas }}
  # A leader can hand over only to a coordinator that is running.
  strategy:
    rollingUpdate: {maxSurge: 100%, maxUnavailable: 0}
  selector:
    matchLabels: {{- include "baton.labels" $own | nindent 6 }}
  template:
    metadata:
      labels: {{- include "baton.labels" $own | nindent 8 }}
    spec:
      serviceAccountName: {{ $name }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "baton.labels" $own | nindent 14 }}
      {{- include "baton.pod" (list . .Values.coordinator) | nindent 6 }}
        {{- with .Values.secrets.tls }}
        - {name: tls, secret: {secretName: {{ quote . }}}}
        {{- end }}
      containers:
        - name: coordinator
          args:
            - coordinator
            {{- include "baton.shape" . | nindent 12 }}
            {{- include "baton.arguments" . | nindent 12 }}
            - --lease={{ $name }}
            - --http=0.0.0.0:8000
            - --grpc=0.0.0.0:50051
            - --internal=0.0.0.0:50052
            {{- if .Values.secrets.tls }}
            - --tls-cert=/etc/baton/tls/tls.crt
            - --tls-key=/etc/baton/tls/tls.key
            {{- end }}
            {{- include "baton.options" .Values.coordinator.options | indent 12 }}
          env:
            {{- include "baton.env" . | nindent 12 }}
            {{- if .Values.secrets.requireApiKey }}
            - name: BATON_API_KEY
              valueFrom: {secretKeyRef: {name: {{ include "baton.secret" . }}, key: api-key}}
            {{- end }}
            {{- range .Values.coordinator.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 50051}
            - {name: internal, containerPort: 50052}
            - {name: probes, containerPort: 8081}
          resources: {{ toJson .Values.coordinator.resources }}
          lifecycle:
            preStop:
              sleep: {seconds: {{ max 1 .Values.shutdown.preStopSeconds }}}
          {{- include "baton.container" (list . 600) | nindent 10 }}
            {{- if .Values.secrets.tls }}
            - {name: tls, mountPath: /etc/baton/tls, readOnly: true}
            {{- end }}
---
{{ include "baton.budget" $own }}
