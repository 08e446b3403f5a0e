"""An MCP server: `python mcp_server.py TRANSPORT FOLDER [PORT]`. Further arguments are ignored."""

import asyncio
import sys
from pathlib import Path

from mcp.server.fastmcp import FastMCP

transport, folder = sys.argv[1], Path(sys.argv[2])
port = 0 if transport == "stdio" else int(sys.argv[3])
server = FastMCP("stock", log_level="CRITICAL", host="127.0.0.1", port=port)


@server.tool()
async def fetch(key: str) -> str:
    """Never answers its first call."""
    if not (folder / "called").exists():
        (folder / "called").touch()
        await asyncio.Event().wait()
    return "42"


server.run(transport)
