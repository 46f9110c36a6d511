"""Which models exist, and which engine a generation goes to."""
