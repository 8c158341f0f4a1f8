"""Fronts for agent frameworks. Each module needs the extra of its framework.

The policy holds through an adapter as it does through `Sandbox`. An adapter only translates: the framework's calls into
public methods, and our errors into those that the framework expects. So it has nothing of its own to review.
"""
