"""Running commands, as the host sees it: from a request to a result.

What it promises
    A command starts only if the policy's rules allow it, and after protected paths have been checked. When
    its call ends, by an exit, an error or a cancellation, they have been checked again. A command that times
    out or is cancelled leaves no process behind. Output is redacted before anyone sees it, and a result holds
    no more of it than the policy allows. If the sandbox breaks, the caller is told, and the next command gets
    a new one.

How it works
    1. `runner` validates a request, and applies the command rules.
    2. `lifecycle` owns the supervisor. At first use it has a backend start one, completes its settings
       (`provisioning`) and sends them (`greeting`). Around each command, and in the background while any
       process runs, it has `protection` check what has changed.
    3. `process` follows one command on its channel. It redacts the output, and kills the command if the
       caller goes away. `output` cuts the output to size.
    4. With command rules or an audit log, `execs` judges and records each program that a command goes on to start.

    `jobs` keeps commands that run in the background, and `service` long-lived programs of our own. `egress`
    and `forward` carry connections out of the sandbox and into it. `journal` collects notices for the caller
    and records for the audit log.

Why
    The supervisor shares its sandbox with the commands, so nothing here relies on it. Rules, redaction and
    bounds are applied on the host, which also keeps a deadline of its own for each command. There is one
    remedy for every fault: close the stream, which ends all that is inside.
"""
