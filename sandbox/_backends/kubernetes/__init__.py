"""A pod on a Kubernetes cluster.

What it promises. Commands run in a pod that meets the "restricted" Pod Security Standard and has
no service account token. A machine's meets "baseline", since root runs it (`machine_pod`).
Unless the policy opens the network, nothing runs until the pod has been shown to be cut off. The
pod stops when the program that started it does.

How it works. `backend.start` takes these steps, speaking to the API server through `cluster`:

1. `manifest` describes the pod. The workspace comes in one of two ways. A directory of ours lies
   on a volume claim that both sides mount, and `claim` lists the parts that the pod sees. A
   directory of the image is copied by an init container (`seeding`), either to an emptyDir or to a
   claim that belongs to this sandbox alone (`own_claim`).
2. The pod is created and watched until it runs. `status` says what its state means.
3. `network` checks that the NetworkPolicies deny the pod everything.
4. `stream` opens an exec stream, and `_supervisor.handover` passes it to the pod's first process, which
   becomes the supervisor.
5. `network` has the supervisor connect to a listener of ours. That must fail.

Why so. The stream is an exec because an attach stream is copied to the pod's log. It goes to the
first process because commands can kill or stop any other, and because all the others end with
that one. The network is checked twice since neither check is enough: a cluster accepts policies
that it does not enforce, and one failed connection says nothing about other destinations.
"""

from ..capabilities import Capabilities

KUBERNETES = Capabilities(
    "kubernetes",
    "kubernetes",
    "kubernetes.backend",
    is_automatic=False,
    confines=True,
    mounts=True,
    host_paths=False,
    container=True,
    keeps=True,
    limits_disk=True,
    filters=True,
)
