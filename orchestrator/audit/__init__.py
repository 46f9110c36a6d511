"""Seeing, proving and re-running stored sessions."""
