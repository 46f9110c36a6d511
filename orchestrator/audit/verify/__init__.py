"""Proving that a log is whole and obeys the rules."""
