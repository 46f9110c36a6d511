"""What becomes of everything that a request can carry: its `fields`, and its `items` and blocks.

A test compares the table with the types of the openai and anthropic SDKs, and fails when they have
something that it does not.
"""
