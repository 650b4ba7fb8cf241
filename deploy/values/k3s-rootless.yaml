# k3s --rootless. Pods cannot reach the host's loopback: give nfs.server another of its addresses.
# /var/lib is a tmpfs there, so never put server.hostPath below it.

# This depends on the user, so the chart asks for it: --set kubeletDir=$HOME/.rancher/k3s/agent/kubelet
# /var/lib/kubelet exists in k3s's namespace, but it is another directory.
kubeletDir: ""
node:
  shareKubeletDir: true
server:
  storageClassName: local-path
