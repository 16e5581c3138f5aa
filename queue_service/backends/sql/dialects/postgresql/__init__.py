"""PostgreSQL, directly or through PgBouncer in transaction mode."""
