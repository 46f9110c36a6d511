"""Uploaded files, the vector stores that hold them, and searching those. All is in the database."""
