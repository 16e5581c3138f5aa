"""What the Alembic revisions import. Released ones never change, so these paths must stay."""
