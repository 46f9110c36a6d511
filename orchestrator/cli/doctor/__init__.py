"""Checking a set-up before it is used."""
