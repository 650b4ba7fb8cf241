# kind and minikube, rootless or not. Their kubelet directory is shared already.
node:
  shareKubeletDir: false
