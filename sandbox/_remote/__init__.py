"""The engine whose sandbox is on a server."""
