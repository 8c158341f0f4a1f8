apiVersion: apps/v1
kind: Deployment
metadata:
  name: sandbox-server
  namespace: sandbox
spec:
  replicas: 2
  strategy:
    type: RollingUpdate
  template:
    spec:
      containers:
        - name: server
          env:
            - name: SANDBOX_SERVER_DATABASE
              valueFrom: { secretKeyRef: { name: sandbox-database, key: url } }
            - name: SANDBOX_SERVER_ADVERTISE
              valueFrom: { fieldRef: { fieldPath: status.podIP } }
      volumes:
        - { name: workspaces, persistentVolumeClaim: null, emptyDir: {} }
        - { name: state, persistentVolumeClaim: null, emptyDir: {} }
