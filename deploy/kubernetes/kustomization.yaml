apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: sandbox
resources:
  - namespace.yaml
  - rbac.yaml
  - network-policy.yaml
  - volumes.yaml
