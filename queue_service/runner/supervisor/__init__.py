"""Runs runners in child processes, so that a timeout holds and a crash costs only one child."""
