"""Finding, reading, replaying and re-running stored sessions."""
