"""The transaction in which a worker, hook or batch operation writes."""
