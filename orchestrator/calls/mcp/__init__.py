"""The provider for MCP servers."""
