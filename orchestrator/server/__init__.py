"""The HTTP server: every API's routes in one app, and the process that serves it."""
