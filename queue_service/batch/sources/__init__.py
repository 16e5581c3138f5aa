"""The sources of rows that `context.each` can read."""
