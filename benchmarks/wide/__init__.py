"""Every interface, at two sizes. `__main__.py` says how to run it."""
