{{- range include "fusenfs.classes" . | fromJsonArray }}
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: {{ quote .name }}
  labels: {{- include "fusenfs.selector" "class" | nindent 4 }}
  {{- with merge (.default | default false | ternary (dict "storageclass.kubernetes.io/is-default-class" "true") dict) (.annotations | default dict) }}
  annotations: {{- include "fusenfs.texts" . | trim | nindent 4 }}
  {{- end }}
provisioner: csi.fusenfs.io
reclaimPolicy: {{ .reclaimPolicy | default "Delete" }}
allowVolumeExpansion: true
{{- with .volumeBindingMode }}
volumeBindingMode: {{ . }}
{{- end }}
{{- with .mountOptions }}
mountOptions: {{- toYaml . | nindent 2 }}
{{- end }}
parameters:
  server: {{ quote .server }}
  share: {{ quote .path }}
  {{- with .parameters }}{{ include "fusenfs.texts" . | trim | nindent 2 }}{{ end }}
  {{- if .secret }}
  {{- include "fusenfs.secretParameters" (list $ . "provisioner" "controller-expand" "node-stage" "node-publish") | trim | nindent 2 }}
  {{- end }}
{{- if $.Values.snapshotter.enabled }}
---
apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshotClass
metadata:
  name: {{ quote .name }}
  labels: {{- include "fusenfs.selector" "class" | nindent 4 }}
driver: csi.fusenfs.io
deletionPolicy: {{ .reclaimPolicy | default "Delete" }}
{{- if .secret }}
parameters: {{- include "fusenfs.secretParameters" (list $ . "snapshotter" "snapshotter-list") | trim | nindent 2 }}
{{- end }}
{{- end }}
{{- end }}
