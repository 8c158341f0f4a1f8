"""The programs that run inside a sandbox with the whole package. The host distrusts them, as it does commands."""
