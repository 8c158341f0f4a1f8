"""Fronts for agent frameworks. Each module needs the extra of its framework.

The policy holds through an adapter as it does through `Sandbox`. An adapter only translates: the framework's calls into
public methods, and our errors into those that the framework expects. Those of Harbor and Inspect also turn
a task's settings into a policy, and so decide how much of the user's policy an untrusted task may have.
"""
