"""The commands that inspect the machine or stored state. Each reads arguments, calls `sandbox.manage` and prints."""
