"""The Python SDK: the same runtime and log as the server, in the user's process."""
