"""Tools from an MCP server. Pass a URL or a command to use your own."""

import asyncio
import sys

from orchestrator import Agent, MCPServer

DICE = [sys.executable, "-m", "orchestrator.cli.demo_server"]


async def main() -> None:
    server = MCPServer(sys.argv[1] if sys.argv[1:] else DICE)
    async with Agent(tools=[server], temperature=0) as agent:
        result = await agent.run("Roll a die with 20 sides.")
    for call in result.calls:
        print(call.name, call.arguments, "->", call.output)
    print(result.text)


asyncio.run(main())
