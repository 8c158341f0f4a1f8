# Two replicas on a PostgreSQL database of yours, with no volume that they share. First:
#   kubectl -n sandbox create secret generic sandbox-database --from-literal=url=postgresql://USER:PASSWORD@HOST/NAME
#   kubectl -n sandbox create secret generic sandbox-key --from-file=key=<(openssl rand -hex 32)
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: sandbox
resources: [../kubernetes]
configMapGenerator:
  - name: sandbox-policy
    behavior: replace
    files: [policy.toml]
patches:
  - path: server.yaml
  - target: { kind: PersistentVolumeClaim }
    patch: '{"$patch": "delete", "apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "any"}}'
