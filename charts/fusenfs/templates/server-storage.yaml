{{- /* If the values leave the place of the data open, the setup Job makes these objects instead. */ -}}
{{- if and .Values.server.enabled (eq (include "fusenfs.serverPlan" . | fromJson).claim "manifest") -}}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "fusenfs.metadata" (list . "server") | nindent 2 }}
  annotations: {helm.sh/resource-policy: keep}
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: {{ quote .Values.server.size }}}
  {{- if .Values.server.hostPath }}
  storageClassName: fusenfs-server-disk
  volumeName: {{ include "fusenfs.serverVolume" . }}
---
# A local volume, unlike a hostPath, ties the pod to its node and takes the pod's fsGroup.
apiVersion: v1
kind: PersistentVolume
metadata:
  name: {{ include "fusenfs.serverVolume" . }}
  labels: {{- include "fusenfs.selector" "server" | nindent 4 }}
  annotations: {helm.sh/resource-policy: keep}
spec:
  accessModes: [ReadWriteOnce]
  capacity: {storage: {{ quote .Values.server.size }}}
  persistentVolumeReclaimPolicy: Retain
  storageClassName: fusenfs-server-disk
  local: {path: {{ quote (clean .Values.server.hostPath) }}}
  nodeAffinity:
    required:
      nodeSelectorTerms:
        - matchExpressions:
            - {key: kubernetes.io/hostname, operator: In, values: [{{ quote .Values.server.node }}]}
  {{- else }}
  storageClassName: {{ quote .Values.server.storageClassName }}
  {{- end }}
{{- end }}
