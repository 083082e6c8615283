"""Answer /predict?x=0.1&y=0.9 with the model that was trained."""

import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

a, b, c = json.loads(Path("/model/model.json").read_text())


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        url = urlsplit(self.path)
        if url.path == "/health":
            self.answer(200, {})
            return
        try:
            x, y = (float(dict(parse_qsl(url.query))[name]) for name in "xy")
        except (KeyError, ValueError):
            self.answer(400, {"error": "Ask for /predict?x=0.1&y=0.9"})
        else:
            self.answer(200, {"above": a * x + b * y + c > 0})

    def answer(self, status: int, content: dict) -> None:
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(content).encode() + b"\n")


ThreadingHTTPServer(("", 8000), Handler).serve_forever()
