"""Adapters for web frameworks. Importing the core imports none of them."""
