"""Private workspaces: a view of a directory, the way back from it, and snapshots. All of it blocks."""
