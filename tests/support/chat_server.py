"""An OpenAI-compatible server on this machine, whose replies a test writes."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "made-up-key-5821"


def completion(content, finish_reason="stop", **message):
    choice = {"message": {"content": content, **message}, "finish_reason": finish_reason}
    return 200, json.dumps({"choices": [choice]}), {}


class Handler(BaseHTTPRequestHandler):
    """Gives the server's replies in order, and repeats the last. A function writes its own."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.body = json.loads(body or "null")
        self.server.requests.append((self.path, self.headers, self.body))
        replies = self.server.replies
        reply = replies.pop(0) if len(replies) > 1 else replies[0]
        with suppress(ConnectionError):
            if reply := reply(self) if callable(reply) else reply:
                status, text, headers = reply
                self.send_response(status)
                for name, value in headers.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(text.encode())

    do_GET = do_POST

    def log_message(self, *args):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.replies, self.requests, self.closing = [completion("VERDICT: CORRECT")], [], threading.Event()


@contextmanager
def serving(monkeypatch):
    monkeypatch.setenv("MMRL_JUDGE_API_KEY", KEY)
    monkeypatch.setattr("mmrl.rewards.chat_client._FIRST_PAUSE", 0.002)
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
