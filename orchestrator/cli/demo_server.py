"""The demo's MCP server, on standard input and output. No model can guess what its tool returns."""

import random

from mcp.server.mcpserver import MCPServer

server = MCPServer("dice")


@server.tool(structured_output=False)
def roll_die(sides: int) -> str:
    """Roll a die with the given number of sides."""
    return f"The die shows {random.randint(1, sides)}."


if __name__ == "__main__":
    server.run()
