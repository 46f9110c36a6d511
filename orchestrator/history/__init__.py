"""What came before a response: sessions and conversations, and their erasure."""
