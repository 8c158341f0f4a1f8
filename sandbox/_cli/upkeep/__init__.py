"""The commands that inspect the machine or stored state. They must work where no sandbox opens."""
