{{- if .Values.holder.enabled -}}
{{- /* An image that the values name may be of a release that cannot take over from another holder. */ -}}
{{- $takesOver := not .Values.holder.image -}}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "fusenfs.metadata" (list . "holder") | nindent 2 }}
automountServiceAccountToken: false
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "fusenfs.metadata" (list . "holder") | nindent 2 }}
spec:
  {{- if $takesOver }}
  # Mounts die if the holder and the plugin are down together. So a new holder starts beside the old
  # one, and is ready only once it has copied every mount.
  {{- include "fusenfs.surge" "100%" | nindent 2 }}
  {{- else }}
  updateStrategy: {type: OnDelete}
  {{- end }}
  selector:
    matchLabels: {{- include "fusenfs.selector" "holder" | nindent 6 }}
  template:
    metadata: {{- include "fusenfs.podMetadata" (list "holder" .Values.holder) | nindent 6 }}
    spec:
      serviceAccountName: fusenfs-holder
      automountServiceAccountToken: false
      {{- include "fusenfs.scheduling" (list . .Values.node) | nindent 6 }}
      enableServiceLinks: false
      {{- if $takesOver }}
      # A holder that is deleted stays until its successor has taken over.
      terminationGracePeriodSeconds: 120
      {{- end }}
      securityContext:
        {{- include "fusenfs.nodeRoot" . | nindent 8 }}
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: fusenfs
          image: {{ .Values.holder.image | default (include "fusenfs.imageName" .) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          terminationMessagePolicy: FallbackToLogsOnError
          args:
            - hold
            - --socket=/holder/holder.sock
            - --log-format={{ .Values.log.format }}
          {{- if $takesOver }}
            - --take-over
            - --ready-address=:29807
          startupProbe:
            tcpSocket: {port: 29807}
            periodSeconds: 1
            failureThreshold: 3600
          {{- end }}
          {{- include "fusenfs.confined" . | nindent 10 }}
          resources: {{- toYaml .Values.holder.resources | nindent 12 }}
          volumeMounts:
            - {name: holder, mountPath: /holder}
      volumes:
        - name: holder
          hostPath:
            path: {{ printf "%s/plugins/csi.fusenfs.io/holder" (include "fusenfs.kubeletDir" .) | quote }}
            type: DirectoryOrCreate
{{- end }}
