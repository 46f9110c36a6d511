"""/v1/files, /v1/vector_stores and /v1/containers."""
