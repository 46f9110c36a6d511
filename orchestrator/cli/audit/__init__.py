"""The commands that read and prove the log."""
