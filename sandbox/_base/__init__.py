"""Plumbing that knows nothing of sandboxes: errors, result types, text, units, paths and tasks."""
