{{/* The start of every name, short enough for the suffixes that controllers add. */}}
{{- define "baton.name" -}}
{{- contains "baton" .Release.Name | ternary .Release.Name (print .Release.Name "-baton") | trunc 36 | trimSuffix "-" -}}
{{- end }}

{{/* Takes (root, component), and selects all the release's pods if the component is empty. */}}
{{- define "baton.labels" -}}
app.kubernetes.io/name: baton
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
{{- with last . }}
app.kubernetes.io/component: {{ . }}
{{- end }}
{{- end }}

{{- define "baton.secret" -}}
{{- .Values.secrets.existing | default (include "baton.name" .) -}}
{{- end }}

{{/* A map of options, as arguments. */}}
{{- define "baton.options" -}}
{{- range $name, $value := . }}
- {{ printf "--%s=%s" $name (kindIs "string" $value | ternary $value (toJson $value)) | quote }}
{{- end }}
{{- end }}

{{/* The coordinator's arguments by which workers are set up. */}}
{{- define "baton.shape" -}}
- {{ .Values.model | quote }}
{{- with .Values.revision }}
- {{ print "--revision=" . | quote }}
{{- end }}
{{- range $role, $group := .Values.groups }}
- --{{ if ne $role "both" }}{{ $role }}-{{ end }}
{{- $group.tensorParallel | ternary "tensor-parallel" "ranks" }}={{ mul $group.hosts $group.ranksPerHost }}
{{- end }}
{{- include "baton.options" .Values.options }}
{{- end }}

{{/* By this a new worker waits for a coordinator of its shape. */}}
{{- define "baton.rollout" -}}
{{- include "baton.shape" . | sha256sum | trunc 10 -}}
{{- end }}

{{/* Arguments of both commands. */}}
{{- define "baton.arguments" -}}
- --rollout={{ include "baton.rollout" . }}
- --advertise=$(POD_IP)
- --probes=0.0.0.0:8081
- --drain-timeout={{ .Values.shutdown.drainSeconds }}
- --log-format=json
{{- end }}

{{- define "baton.env" -}}
- name: POD_IP
  valueFrom: {fieldRef: {fieldPath: status.podIP}}
- name: BATON_SECRET
  valueFrom: {secretKeyRef: {name: {{ include "baton.secret" . }}, key: secret}}
- name: HF_TOKEN
  valueFrom: {secretKeyRef: {name: {{ include "baton.secret" . }}, key: hf-token, optional: true}}
{{- end }}

{{/* What every container has. Takes (root, the seconds that it may take to start). */}}
{{- define "baton.container" -}}
{{- $root := first . -}}
image: "{{ $root.Values.image.repository }}:{{ $root.Values.image.tag | default $root.Chart.AppVersion }}"
imagePullPolicy: {{ $root.Values.image.pullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
startupProbe:
  httpGet: {path: /startupz, port: probes}
  periodSeconds: 2
  failureThreshold: {{ div (last .) 2 | max 1 }}
# Ten seconds, which outlasts a change of leader.
readinessProbe:
  httpGet: {path: /readyz, port: probes}
  periodSeconds: 2
  failureThreshold: 5
livenessProbe:
  httpGet: {path: /livez, port: probes}
  periodSeconds: 5
  failureThreshold: 3
volumeMounts:
  - {name: cache, mountPath: /home/baton/.cache}
  - {name: tmp, mountPath: /tmp}
{{- end }}

{{/* What every pod has. Takes (root, the values of its kind). */}}
{{- define "baton.pod" -}}
{{- $values := (first .).Values -}}
terminationGracePeriodSeconds: {{ add $values.shutdown.preStopSeconds $values.shutdown.drainSeconds 10 }}
enableServiceLinks: false
imagePullSecrets: {{ toJson $values.image.pullSecrets }}
nodeSelector: {{ toJson (last .).nodeSelector }}
tolerations: {{ toJson (last .).tolerations }}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
volumes:
  - name: cache
    {{- with $values.cache.claim }}
    persistentVolumeClaim: {claimName: {{ quote . }}}
    {{- else }}
    emptyDir: {}
    {{- end }}
  - {name: tmp, emptyDir: {}}
{{- end }}

{{/* Takes (root, component). */}}
{{- define "baton.budget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "baton.name" (first .) }}-{{ last . }}
  labels: {{- include "baton.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "baton.labels" . | nindent 6 }}
{{- end }}
