"""An agent in the terminal."""
