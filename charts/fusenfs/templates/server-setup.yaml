{{- /*
A hook, so that it can mark what an earlier manifest had before Helm or Argo CD would delete that,
and so that its permissions end with it. kubectl applies it as plain objects.
*/ -}}
{{- define "fusenfs.hook" -}}
annotations:
  helm.sh/hook: pre-install,pre-upgrade
  helm.sh/hook-weight: {{ quote . }}
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}

{{- define "fusenfs.setupPod" -}}
{{- $server := .Values.server }}
{{- $plan := include "fusenfs.serverPlan" . | fromJson -}}
metadata: {{- include "fusenfs.podMetadata" (list "setup" $server) | nindent 2 }}
spec:
  serviceAccountName: fusenfs-setup
  automountServiceAccountToken: true
  restartPolicy: Never
  {{- include "fusenfs.scheduling" (list . (pick $server "priorityClassName" "nodeSelector" "tolerations")) | nindent 2 }}
  # Beside a running server, an image that its node lacks fails the upgrade before the server stops.
  affinity:
    podAffinity:
      preferredDuringSchedulingIgnoredDuringExecution:
        - weight: 100
          podAffinityTerm:
            topologyKey: kubernetes.io/hostname
            labelSelector:
              matchLabels: {{- include "fusenfs.selector" "server" | nindent 16 }}
  enableServiceLinks: false
  securityContext: {{- include "fusenfs.nonRoot" . | nindent 4 }}
  containers:
    - name: fusenfs
      {{- include "fusenfs.image" . | nindent 6 }}
      args:
        - set-up-server
        - --namespace={{ .Release.Namespace }}
        - --release={{ .Release.Name }}
        - --certificates={{ $plan.certificates }}
        {{- if $plan.claim }}
        - --size={{ $server.size }}
        - {{ printf "--storage-class=%s" $server.storageClassName | quote }}
        - {{ printf "--host-path=%s" (and $server.hostPath (clean $server.hostPath)) | quote }}
        - {{ printf "--node=%s" $server.node | quote }}
        - {{ printf "--image=%s" (include "fusenfs.imageName" .) | quote }}
        {{- end }}
        {{- include "fusenfs.logArgs" . | nindent 8 }}
      {{- include "fusenfs.confined" . | nindent 6 }}
      resources: {{- toYaml .Values.sidecars.resources | nindent 8 }}
{{- end }}

{{- $plan := dict }}
{{- if .Values.server.enabled }}
  {{- $plan = include "fusenfs.serverPlan" . | fromJson }}
{{- end }}
{{- if or $plan.certificates $plan.claim }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "fusenfs.metadata" (list . "setup") | nindent 2 }}
  {{- include "fusenfs.hook" 0 | nindent 2 }}
automountServiceAccountToken: true
{{- with .Values.imagePullSecrets }}
imagePullSecrets: {{- toYaml . | nindent 2 }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "fusenfs.metadata" (list . "setup") | nindent 2 }}
  {{- include "fusenfs.hook" 0 | nindent 2 }}
rules:
  {{- if $plan.certificates }}
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  - {apiGroups: [""], resources: [secrets], resourceNames: [fusenfs-server-tls, fusenfs-client-tls], verbs: [get, patch]}
  {{- end }}
  {{- if eq $plan.claim "manifest" }}
  - {apiGroups: [""], resources: [persistentvolumeclaims], resourceNames: [fusenfs-server], verbs: [get]}
  {{- else if $plan.claim }}
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [create]}
  - {apiGroups: [""], resources: [persistentvolumeclaims], resourceNames: [fusenfs-server], verbs: [get, patch]}
  {{- end }}
  {{- if $plan.directory }}
  - {apiGroups: [""], resources: [pods], verbs: [create]}
  - {apiGroups: [""], resources: [pods], resourceNames: [fusenfs-setup-directory], verbs: [get, delete]}
  {{- end }}
  {{- if .Values.openshift }}
  - {apiGroups: [security.openshift.io], resources: [securitycontextconstraints], resourceNames: [{{ ternary "privileged" "nonroot-v2" $plan.directory }}], verbs: [use]}
  {{- end }}
{{- if $plan.claim }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: fusenfs-setup
  {{- include "fusenfs.hook" 0 | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [persistentvolumes], verbs: [list, patch]}
  {{- if eq $plan.claim "setup" }}
  - {apiGroups: [""], resources: [persistentvolumes], verbs: [create]}
  - {apiGroups: [""], resources: [nodes], verbs: [list]}
  - {apiGroups: [storage.k8s.io], resources: [storageclasses], verbs: [list]}
  {{- end }}
{{- end }}
{{- range $plan.claim | empty | ternary (list "Role") (list "Role" "ClusterRole") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ . }}Binding
metadata:
  name: fusenfs-setup
  {{- if eq . "Role" }}
  namespace: {{ quote $.Release.Namespace }}
  {{- end }}
  {{- include "fusenfs.hook" 1 | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ . }}, name: fusenfs-setup}
subjects:
  - {kind: ServiceAccount, name: fusenfs-setup, namespace: {{ quote $.Release.Namespace }}}
{{- end }}
---
{{- $pod := include "fusenfs.setupPod" . }}
apiVersion: batch/v1
kind: Job
metadata:
  # A Job's pod cannot be changed, so another pod takes another name.
  name: fusenfs-setup-{{ sha256sum $pod | trunc 8 }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "fusenfs.selector" "setup" | nindent 4 }}
  {{- include "fusenfs.hook" 2 | nindent 2 }}
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: 2
  activeDeadlineSeconds: 1800
  ttlSecondsAfterFinished: 600
  template: {{- $pod | nindent 4 }}
{{- end }}
