"""Keeps items in SQLite, PostgreSQL or MySQL. This package holds all of the SQL."""
