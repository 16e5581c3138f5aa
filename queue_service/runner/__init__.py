"""Claims items, calls their workers, and records the outcomes."""
