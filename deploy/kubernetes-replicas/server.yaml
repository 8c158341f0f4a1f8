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
            - { name: SANDBOX_SERVER_KEY_FILE, value: /etc/sandbox-key/key }
          volumeMounts:
            - { name: key, mountPath: /etc/sandbox-key, readOnly: true }
      volumes:
        - { name: key, secret: { secretName: sandbox-key, defaultMode: 0440 } }
        - { name: workspaces, persistentVolumeClaim: null, emptyDir: {} }
        - { name: state, persistentVolumeClaim: null, emptyDir: {} }
