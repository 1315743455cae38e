"""A small to-do list behind a login, to try web tasks on.

python envs/todo/app.py 8001 8002
"""

import html
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs

PAGE = """<!doctype html><title>To do</title><body style="font: 20px sans-serif">
<form method=post action=/add><input name=item size=12 style="font: inherit" autocomplete=off>
<button style="font: inherit">Add</button></form><ul>{items}</ul>"""
COOKIE = "session=example"


class Handler(BaseHTTPRequestHandler):
    server: "Todo"

    def do_GET(self) -> None:
        if self.path == "/items":
            self.reply(200, json.dumps(self.server.items))
        elif COOKIE in self.headers.get("Cookie", ""):
            self.reply(200, PAGE.format(items="".join(f"<li>{html.escape(item)}" for item in self.server.items)))
        else:
            self.reply(401, "Log in first.")

    def do_POST(self) -> None:
        form = parse_qs(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
        self.server.items = [] if self.path == "/clear" else self.server.items + form.get("item", [])
        self.reply(303 if self.path == "/add" else 200, "", Location="/")

    def reply(self, status: int, body: str, **headers: str) -> None:
        self.send_response(status)
        for name, value in {"Content-Type": "text/html; charset=utf-8", **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_: object) -> None:
        pass


class Todo(ThreadingHTTPServer):
    def __init__(self, port: int, handler: type[Handler] = Handler) -> None:
        super().__init__(("127.0.0.1", port), handler)
        self.items: list[str] = []


if __name__ == "__main__":
    for port in sys.argv[1:] or ["8001", "8002"]:
        threading.Thread(target=Todo(int(port)).serve_forever).start()
        print(f"Serving http://127.0.0.1:{port}")
