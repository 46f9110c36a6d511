"""From a caller's order to an admitted request, or a refusal."""
