{{/* Takes (root, role). */}}
{{- define "baton.worker" -}}
{{- $root := first . }}
{{- $worker := $root.Values.worker }}
{{- $group := index $root.Values.groups (last .) }}
{{- $spread := gt (int $group.hosts) 1 }}
{{- $resources := deepCopy $worker.resources }}
{{- if ne $worker.device "cpu" }}
{{- $resources = merge $resources (dict "limits" (dict $worker.gpuResource $group.ranksPerHost)) }}
{{- end -}}
metadata:
  labels: {{- include "baton.labels" . | nindent 4 }}
spec:
  automountServiceAccountToken: false
  {{- include "baton.pod" (list $root $worker) | nindent 2 }}
  containers:
    - name: worker
      args:
        - worker
        - --coordinator={{ include "baton.name" $root }}-internal:50052
        - --role={{ last . }}
        {{- /* A LeaderWorkerSet's new pods have the key of the old, whose group they must not join. */}}
        - --group=$(GROUP)-{{ include "baton.rollout" $root }}
        - --rank={{ $spread | ternary "$(HOST)" "0" }}
        - --processes={{ $group.ranksPerHost }}
        - --device={{ $worker.device }}
        {{- include "baton.arguments" $root | nindent 8 }}
        {{- include "baton.options" $worker.options | indent 8 }}
      env:
        {{- include "baton.env" $root | nindent 8 }}
        {{- if $spread }}
        - name: GROUP
          valueFrom: {fieldRef: {fieldPath: "metadata.labels['leaderworkerset.sigs.k8s.io/group-key']"}}
        - name: HOST
          valueFrom: {fieldRef: {fieldPath: "metadata.labels['leaderworkerset.sigs.k8s.io/worker-index']"}}
        {{- else }}
        - name: GROUP
          valueFrom: {fieldRef: {fieldPath: metadata.name}}
        {{- end }}
        {{- range $worker.env }}
        - {{ toJson . }}
        {{- end }}
      ports:
        - {name: probes, containerPort: 8081}
      resources: {{ toJson $resources }}
      {{- include "baton.container" (list $root $worker.startupSeconds) | nindent 6 }}
{{- end }}

{{- if not (or .Values.groups.both.replicas .Values.groups.generation.replicas) }}
{{- fail "no group generates: set groups.both.replicas or groups.generation.replicas" }}
{{- end }}
{{- range $role, $group := .Values.groups }}
{{- if $group.replicas }}
{{- $own := list $ $role }}
{{- $name := print (include "baton.name" $) "-" $role }}
{{- $spread := gt (int $group.hosts) 1 }}
{{- $scaled := gt (int $group.maxReplicas) (int $group.replicas) }}
{{- $api := $spread | ternary "leaderworkerset.x-k8s.io/v1" "apps/v1" }}
{{- $kind := $spread | ternary "LeaderWorkerSet" "Deployment" }}
{{- $roll := $.Values.worker.surge | ternary "{maxSurge: 1, maxUnavailable: 0}" "{maxSurge: 0, maxUnavailable: 1}" }}
---
apiVersion: {{ $api }}
kind: {{ $kind }}
metadata:
  name: {{ $name }}
  labels: {{- include "baton.labels" $own | nindent 4 }}
spec:
  {{- if not $scaled }}
  replicas: {{ $group.replicas }}
  {{- end }}
  {{- if $spread }}
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration: {{ $roll }}
  startupPolicy: LeaderCreated
  leaderWorkerTemplate:
    size: {{ $group.hosts }}
    # When one pod is lost the others keep their weights, unless it is the first, which owns them.
    restartPolicy: None
    workerTemplate: {{- include "baton.worker" $own | nindent 6 }}
  {{- else }}
  progressDeadlineSeconds: {{ add $.Values.worker.startupSeconds 600 }}
  strategy:
    rollingUpdate: {{ $roll }}
  selector:
    matchLabels: {{- include "baton.labels" $own | nindent 6 }}
  template: {{- include "baton.worker" $own | nindent 4 }}
  {{- end }}
---
{{ include "baton.budget" $own }}
{{- if $scaled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ $name }}
  labels: {{- include "baton.labels" $own | nindent 4 }}
spec:
  scaleTargetRef: {apiVersion: {{ $api }}, kind: {{ $kind }}, name: {{ $name }}}
  minReplicas: {{ $group.replicas }}
  maxReplicas: {{ $group.maxReplicas }}
  metrics:
    {{- range eq $role "generation" | ternary (list "requests" "handoffs") (list "requests") }}
    - type: External
      external:
        metric:
          name: baton_num_{{ . }}_waiting
          selector:
            matchLabels: {service: {{ include "baton.name" $ }}}
        target: {type: AverageValue, averageValue: {{ quote $.Values.autoscaling.queuePerGroup }}}
    {{- end }}
  # An empty queue does not show that fewer groups would do, so they go one at a time.
  behavior:
    scaleDown:
      stabilizationWindowSeconds: 600
      policies: [{type: Pods, value: 1, periodSeconds: 600}]
{{- end }}
{{- end }}
{{- end }}
