"""The scripted engine: an HTTP server that writes what it is told to."""
