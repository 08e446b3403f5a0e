"""A real MCP server: `python mcp_server.py TRANSPORT [PORT]`.

The tool `work` reports each number that it is given once a file of that position exists, so a test
sets its pace.
"""

import sys
from pathlib import Path

import anyio
import uvicorn
from pydantic import BaseModel

try:
    from mcp.server.mcpserver import Context, MCPServer
except ImportError:  # mcp 1
    from mcp.server.fastmcp import Context
    from mcp.server.fastmcp import FastMCP as MCPServer

server = MCPServer("parts", log_level="ERROR")


async def go_ahead(folder, position):
    while not Path(folder, str(position)).exists():
        await anyio.sleep(0.01)


@server.tool()
async def work(folder: str, reports: list[int], ctx: Context) -> str:
    for position, number in enumerate(reports):
        await go_ahead(folder, position)
        await ctx.report_progress(number)
        await ctx.info("reported")
    await go_ahead(folder, len(reports))
    return "done"


class Answer(BaseModel):
    yes: bool


@server.tool()
async def confirm(ctx: Context) -> str:
    return (await ctx.elicit("Go on?", Answer)).action


if __name__ == "__main__":
    if sys.argv[1] == "stdio":
        server.run()
    else:
        app = server.sse_app() if sys.argv[1] == "sse" else server.streamable_http_app()
        uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[2]), log_level="error")
