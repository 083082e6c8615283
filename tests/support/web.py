"""Provides small HTTP servers on loopback that stand in for a cloud's services."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def serving(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def answering(answer):
    """Serve each request with `answer(request, body)`, which returns a status and text or a JSON value."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            code, content = answer(self, self.rfile.read(int(self.headers["Content-Length"] or 0)).decode())
            self.send_response(code)
            self.end_headers()
            self.wfile.write((content if isinstance(content, str) else json.dumps(content)).encode())

        do_POST = do_GET  # noqa: N815

        def log_message(self, *_):
            pass

    return serving(Handler)
