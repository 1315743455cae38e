"""An MCP server for tests: over standard input and output, or with a socket's descriptor over HTTP."""

import io
import os
import sys
import time

import PIL.Image
import uvicorn
from mcp.server.mcpserver import Image, MCPServer
from starlette.responses import Response

server, items = MCPServer("shop"), []


@server.tool(name="add-item")
def add_item(item: str) -> str:
    """Puts it in the basket."""
    items.append(item)
    return " ".join(items)


@server.tool()
def photo(width: int) -> list:
    """Shows it."""
    PIL.Image.new("RGB", (width, 8), "red").save(file := io.BytesIO(), "PNG")
    return ["Here:", Image(data=file.getvalue(), format="png")]


@server.tool()
def variable(name: str) -> str:
    """Reads an environment variable."""
    return os.environ.get(name, "unset")


@server.tool()
def wait() -> str:
    """Takes long."""
    time.sleep(30)
    return ""


def guarded(app):
    async def answer(scope, receive, send):
        is_let_in = scope["type"] != "http" or (b"authorization", b"Bearer open-sesame") in scope["headers"]
        await (app if is_let_in else Response(status_code=401))(scope, receive, send)

    return answer


if __name__ == "__main__":
    if sys.argv[1:]:
        uvicorn.run(guarded(server.streamable_http_app()), fd=int(sys.argv[1]), log_level="error")
    else:
        server.run()
