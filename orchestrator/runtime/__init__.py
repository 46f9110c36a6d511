"""Runs responses: the loop, recovery, and the wiring of log, models and tools."""
