"""An MCP server: `python mcp_server.py TRANSPORT FOLDER [PORT]`. Further arguments are ignored."""

import asyncio
import sys
from pathlib import Path

from mcp.server.fastmcp import Context, FastMCP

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


@server.tool()
async def index(key: str, context: Context) -> str:
    """Reports each part as the test lets it finish."""
    (folder / "called").touch()
    for number in range(5):
        while not (folder / f"part {number}").exists():
            await asyncio.sleep(0.02)
        await context.report_progress(number + 1, 5)
    return "indexed"


server.run(transport)
