"""Checks of what others wrote: schemas, network addresses and images."""
