"""`Sandbox`, its blocking twin and the pool: what programs hold.

A `Sandbox` behaves alike wherever it runs, and closing it ends all that it started.

It has almost no logic. It keeps what it was made with in a `Setup`, opens a local or a remote `Engine`, and passes each
call on. A task of its own holds the engine open, so that any task may close it. `SyncSandbox` runs the same object on
an event loop in another thread.

Each public method is thus documented once, and an engine need not know how it is called.
"""
