"""Anthropic Messages: a translation of its request, and a view of the fold."""
