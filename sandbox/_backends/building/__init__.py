"""Images from Dockerfiles, on Docker and Podman.

What it promises. An image is built once for each content: the instructions, the files that they copy, the arguments
and the bases. Nothing of the host goes in but those files, and no link is followed to get them.
A build has a network only if the sandbox's is open, or the policy opens one for it.

How it works.

1. `syntax` cuts the Dockerfile into instructions. It does no I/O.
2. `plain` rewrites those for a builder that knows no here-documents and few flags, and lists what they copy.
3. `context` hashes those files and, if no image has that hash as its tag, packs them.
4. `builder` has the engine build, and reports its progress or the step that failed.

Why so. The engines' API offers the old builder everywhere, and BuildKit only to a client that holds a gRPC session.
Rewriting gives one result on every engine. It also means that only listed flags pass, so a Dockerfile can ask for no
secret, socket or network of the host's.
"""
