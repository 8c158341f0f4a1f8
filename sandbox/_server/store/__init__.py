"""What outlives a server, and what replicas share: SQLite by default, or PostgreSQL."""
