apiVersion: apps/v1
kind: Deployment
metadata:
  name: sandbox-server
spec:
  replicas: 1 # its records are one SQLite file
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app.kubernetes.io/name: sandbox-server
  template:
    metadata:
      labels:
        app.kubernetes.io/name: sandbox-server
    spec:
      serviceAccountName: sandbox-server
      enableServiceLinks: false # they would set SANDBOX_SERVER_PORT
      terminationGracePeriodSeconds: 60 # to drain calls; the sandboxes' pods run on for the next server
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: server
          image: workspace-sandbox-server # built from images/server.Dockerfile; see kustomization.yaml
          imagePullPolicy: IfNotPresent
          command: [sandbox, serve]
          args: [--host=0.0.0.0, --workspaces=/workspaces, --policy=default=/etc/sandbox/policy.toml]
          env:
            - { name: SANDBOX_STATE_DIR, value: /state }
            - { name: HOME, value: /tmp }
          ports:
            - { name: http, containerPort: 8000 }
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            initialDelaySeconds: 30
            timeoutSeconds: 10
          resources:
            requests: { cpu: 250m, memory: 512Mi }
            limits: { memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - { name: workspaces, mountPath: /workspaces }
            - { name: state, mountPath: /state }
            - { name: policy, mountPath: /etc/sandbox, readOnly: true }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: workspaces, persistentVolumeClaim: { claimName: sandbox-workspaces } }
        - { name: state, persistentVolumeClaim: { claimName: sandbox-state } }
        - { name: policy, configMap: { name: sandbox-policy } }
        - { name: tmp, emptyDir: {} }
---
apiVersion: v1
kind: Service
metadata:
  name: sandbox-server
spec:
  selector:
    app.kubernetes.io/name: sandbox-server
  ports:
    - { name: http, port: 8000, targetPort: http }
