# The stock image starts as root and chowns its data directory, which works on any export.
# First: kubectl create secret generic postgresql --from-literal=password=...
apiVersion: v1
kind: Service
metadata:
  name: postgresql
spec:
  selector: {app: postgresql}
  ports:
    - port: 5432
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: postgresql
spec:
  serviceName: postgresql
  selector:
    matchLabels: {app: postgresql}
  template:
    metadata:
      labels: {app: postgresql}
    spec:
      containers:
        - name: postgresql
          image: docker.io/library/postgres:17
          env:
            - name: POSTGRES_PASSWORD
              valueFrom: {secretKeyRef: {name: postgresql, key: password}}
          volumeMounts:
            - {name: data, mountPath: /var/lib/postgresql/data}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        storageClassName: fusenfs
        # Two servers on one data directory would corrupt it.
        accessModes: [ReadWriteOncePod]
        resources:
          requests: {storage: 10Gi}
