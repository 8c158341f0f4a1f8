apiVersion: v1
kind: Namespace
metadata:
  name: sandbox
  labels:
    # Without this, the right to create pods is the right to take over a node.
    pod-security.kubernetes.io/enforce: restricted
