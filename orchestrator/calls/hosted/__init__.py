"""The tools that this server runs itself. Each is a provider, and is imported only when used."""
