"""What stands behind a `Sandbox`: the interfaces, and the engine that runs on this machine."""
