"""Chat Completions: a translation of its request, and a view of the fold."""
