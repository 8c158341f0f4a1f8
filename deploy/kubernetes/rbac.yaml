apiVersion: v1
kind: ServiceAccount
metadata:
  name: sandbox-server
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: sandbox-server
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, get, list, watch, delete]
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [get, create] # a WebSocket opens with GET
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [create, list, delete] # only for kubernetes.own_claim_size
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [list] # to see that none opens a sandbox's network
  - apiGroups: [metrics.k8s.io]
    resources: [pods]
    verbs: [list] # for each sandbox's processor and memory
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: sandbox-server
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: sandbox-server
subjects:
  - kind: ServiceAccount
    name: sandbox-server
