"""Running responses: the loop, the worker that owns them, recovery, and the way in to all three."""
