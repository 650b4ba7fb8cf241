{{/* Names are fixed: a cluster has one CSIDriver of this name, and so one release. */}}

{{/* Takes the component's name. */}}
{{- define "fusenfs.selector" -}}
app.kubernetes.io/name: fusenfs
app.kubernetes.io/component: {{ . }}
{{- end }}

{{/* Takes (list $ COMPONENT). */}}
{{- define "fusenfs.metadata" -}}
{{- $top := first . -}}
name: fusenfs-{{ last . }}
namespace: {{ $top.Release.Namespace | quote }}
labels: {{- include "fusenfs.selector" (last .) | nindent 2 }}
{{- end }}

{{/* Takes a map. Kubernetes wants text, but `--set` and YAML make numbers and booleans of some. */}}
{{- define "fusenfs.texts" -}}
{{- range $key, $value := . }}
{{ quote $key }}: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}
{{- end }}
{{- end }}

{{/* Takes (list COMPONENT VALUES), where VALUES is the component's block. */}}
{{- define "fusenfs.podMetadata" -}}
{{- $values := last . -}}
labels: {{- include "fusenfs.selector" (first .) | nindent 2 }}
  {{- range keys (include "fusenfs.selector" "" | fromYaml) | sortAlpha }}
    {{- if hasKey ($values.podLabels | default dict) . }}
      {{- fail (printf "podLabels cannot set %s, by which the chart finds its pods" .) }}
    {{- end }}
  {{- end }}
  {{- with $values.podLabels }}{{ include "fusenfs.texts" . | trim | nindent 2 }}{{ end }}
{{- with $values.podAnnotations }}
annotations: {{- include "fusenfs.texts" . | trim | nindent 2 }}
{{- end }}
{{- end }}

{{/* Takes the component's block. These come after the chart's own flags, and so win. */}}
{{- define "fusenfs.extraArgs" -}}
{{- range .extraArgs }}
- {{ trim . | quote }}
{{- end }}
{{- end }}

{{/* Takes (list $ VALUES), where VALUES is the component's block. */}}
{{- define "fusenfs.scheduling" -}}
{{- $values := last . -}}
priorityClassName: {{ $values.priorityClassName | quote }}
{{- with $values.nodeSelector }}
nodeSelector: {{- toYaml . | nindent 2 }}
{{- end }}
{{- with $values.tolerations }}
tolerations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- with $values.affinity }}
affinity: {{- toYaml . | nindent 2 }}
{{- end }}
{{- with (first .).Values.imagePullSecrets }}
imagePullSecrets: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* A DaemonSet's old pod is deleted only once its successor on the same node is ready. */}}
{{- define "fusenfs.surge" -}}
updateStrategy:
  type: RollingUpdate
  rollingUpdate: {maxSurge: {{ . }}, maxUnavailable: 0}
{{- end }}

{{/* toJson keeps a tag such as 20260101 from becoming 2.0260101e+07. */}}
{{- define "fusenfs.imageName" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion | toJson | trimAll "\"" }}
{{- end }}

{{- define "fusenfs.image" -}}
image: {{ include "fusenfs.imageName" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}

{{- define "fusenfs.logArgs" -}}
- --log-level={{ .Values.log.level }}
- --log-format={{ .Values.log.format }}
{{- end }}

{{/* The arguments that the controller and the node plugin share. */}}
{{- define "fusenfs.driverArgs" -}}
- --endpoint=unix:///csi/csi.sock
- --metrics-address=:29809
{{ include "fusenfs.logArgs" . }}
{{- include "fusenfs.movedServerArgs" . }}
{{- if .Values.server.enabled }}
{{- /* The kubelet gives every pod the addresses of its namespace's Services, so no DNS is needed. */}}
- --add-host={{ include "fusenfs.serverName" . }}=$(FUSENFS_SERVER_SERVICE_HOST)
{{- end }}
{{- end }}

{{/* The livenessprobe sidecar answers these. They are patient: a restart costs more than a slow answer. */}}
{{- define "fusenfs.driverProbes" -}}
ports:
  - {name: health, containerPort: 29808}
  - {name: metrics, containerPort: 29809}
startupProbe:
  httpGet: {path: /healthz, port: health}
  periodSeconds: 2
  timeoutSeconds: 5
  failureThreshold: 150
livenessProbe:
  httpGet: {path: /healthz, port: health}
  periodSeconds: 30
  timeoutSeconds: 15
  failureThreshold: 5
{{- end }}

{{- define "fusenfs.confined" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{- define "fusenfs.nonRoot" -}}
runAsNonRoot: true
runAsUser: 65532
runAsGroup: 65532
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* Root owns the kubelet's directories; under SELinux, only spc_t may use them. */}}
{{- define "fusenfs.nodeRoot" -}}
runAsUser: 0
runAsGroup: 0
seLinuxOptions: {type: spc_t}
{{- end }}

{{/* Takes (list $ IMAGE_KEY ARGUMENTS...). The last key is volumeMounts, so that a caller can add to it. */}}
{{- define "fusenfs.sidecar" -}}
{{- $top := first . -}}
{{- $key := index . 1 -}}
- name: {{ kebabcase $key }}
  image: {{ get $top.Values.sidecars.images $key | quote }}
  imagePullPolicy: IfNotPresent
  args:
    {{- if ne $key "registrar" }}
    - --csi-address=/csi/csi.sock
    {{- end }}
    {{- range slice . 2 }}
    - {{ quote . }}
    {{- end }}
  {{- include "fusenfs.confined" $top | nindent 2 }}
  resources: {{- toYaml $top.Values.sidecars.resources | nindent 4 }}
  volumeMounts:
    - {name: socket, mountPath: /csi}
{{- end }}

{{- define "fusenfs.kubeletDir" -}}
{{ required "set kubeletDir to the kubelet's --root-dir. For rootless k3s, which does not use /var/lib/kubelet, add: --set kubeletDir=$HOME/.rancher/k3s/agent/kubelet (with the home directory of the user who runs k3s; or agent/kubelet in its --data-dir)" .Values.kubeletDir | clean }}
{{- end }}
