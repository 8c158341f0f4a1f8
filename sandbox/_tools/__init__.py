"""Tools: what a model can call, where their code runs, and the one path that every call takes.

What it promises. Every operation of a sandbox is recorded, and every tool call is also validated,
put to the host's hook, and redacted. Code that the agent or a repository's authors could have
written runs on the host only if the user has approved those very bytes.

How a call works. `pipeline` records it, has `registry` find the tool and check that the policy
offers it, validates the arguments (`tool`, `schemas`), asks the hook, and runs the tool with a
context (`context`). `results` then redacts the result and cuts it to size. Our own tools are in
`builtin`.

How a custom tool is loaded. `discovery` and `plugins` list candidate files, and run none. `loading`
reads each, and asks `trust` whether it needs approval and has it. Where it may then run is decided
in `admission`:

    Python, approved or needing no approval    on the host, imported by `importing`
    TypeScript, approved or needing none       in the sandbox, sent the files that it needs
    Not approved                               in the sandbox, if the agent's commands could run
                                               it there anyway (Python only if the host asks for
                                               that); otherwise nowhere

In the sandbox there is one process for each language. `launching` gives its command line,
`tool_process` speaks to it, and `callbacks` answers what it asks of the host. All that it sends is untrusted.

Why in that order. The record comes first, so that a call which fails or is refused is in the audit
log too. The hook comes after validation, so that it judges the arguments that the tool will get.
Redaction comes before cutting, since half a secret would not be recognised. And a module is judged
before it is imported, since importing runs it.
"""
