# Nothing in and nothing out. A policy's allow-list still works: that traffic goes through the server.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: sandbox-deny-all
spec:
  podSelector:
    matchLabels:
      workspace-sandbox/network: closed
  policyTypes: [Ingress, Egress]
