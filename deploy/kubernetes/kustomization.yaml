apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: sandbox
resources:
  - namespace.yaml
  - rbac.yaml
  - network-policy.yaml
  - volumes.yaml
  - server.yaml
configMapGenerator:
  - name: sandbox-policy
    files: [policy.toml]
images:
  - name: workspace-sandbox-server
    newName: registry.example.com/workspace-sandbox-server # where you pushed it
    newTag: 0.1.0
