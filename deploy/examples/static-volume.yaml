# A directory that exists already, mounted in place with the owners that the server has.
apiVersion: v1
kind: PersistentVolume
metadata:
  name: media
spec:
  accessModes: [ReadWriteMany]
  capacity: {storage: 1Ti}
  persistentVolumeReclaimPolicy: Retain
  csi:
    driver: csi.fusenfs.io
    # Any text that no other volume has.
    volumeHandle: media
    volumeAttributes:
      server: nas.example
      share: /export
      subDir: media
      ownership: native
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: media
spec:
  storageClassName: ""
  volumeName: media
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 1Ti}
