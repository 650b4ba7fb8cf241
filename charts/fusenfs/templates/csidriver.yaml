apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: csi.fusenfs.io
  labels: {{- include "fusenfs.selector" "driver" | nindent 4 }}
spec:
  attachRequired: false
  podInfoOnMount: true
  fsGroupPolicy: File
  # The kubelet then repeats each publish, which brings renewed certificates and repairs a dead mount.
  requiresRepublish: true
  # Kubernetes never lets this list change. The node plugin refuses inline volumes unless they are enabled.
  volumeLifecycleModes: [Persistent, Ephemeral]
