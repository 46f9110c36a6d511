"""The HTTP APIs. Each translates its request into ours, and is a view of the same fold."""
