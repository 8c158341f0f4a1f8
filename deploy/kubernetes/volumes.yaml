# Each sandbox pod mounts one directory of this; the server mounts all of it.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: sandbox-workspaces
spec:
  accessModes: [ReadWriteMany] # ReadWriteOnce will do in a cluster of one node
  resources:
    requests:
      storage: 100Gi
---
# Tokens, records and checkpoints, which no sandbox pod mounts.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: sandbox-state
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 20Gi
