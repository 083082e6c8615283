"""Provides a client of the sandbox's VictoriaLogs, and a fake server with Loki's documented HTTP API."""

import json
import random
import re
import threading
from contextlib import contextmanager
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import httpx

from sandbox import log_store
from sandbox.layout import Layout
from sandbox.waiting import wait_until

STRING = r'"(?:[^"\\]|\\.)*"'
MATCHER = rf"([A-Za-z_]\w*)=({STRING})"
STAGE = rf" \|~ ({STRING})| \| ([A-Za-z_]\w*)(=~|!~)({STRING})"
QUERY = re.compile(rf"\{{(?P<selector>{MATCHER}(?:, {MATCHER})*)\}}(?P<stages>(?:{STAGE})*)")


class Victoria:
    """Writes and counts lines in VictoriaLogs.

    `fields` configure a connection that reaches the store directly, in a tenant of the test's own.
    """

    names = ("k8s.namespace.name", "k8s.pod.name", "k8s.container.name", "k8s.node.name")

    def __init__(self):
        self._url, account = log_store.url(Layout()), str(random.randrange(1, 2**31))
        self._headers = {"AccountID": account, "ProjectID": "7"}
        self._put = 0
        self.fields = {
            "log_store": "victorialogs",
            "log_store_url": self._url,
            "log_store_tenant": f"{account}:7",
        }

    def put(self, entries):
        """Insert entries and wait until they are stored. Each is a time in ns, a text and its fields."""
        rows = [json.dumps({"_time": _stamp(time), "_msg": text, **fields}) for time, text, fields in entries]
        self._post("/insert/jsonline", self._headers, content="\n".join(rows))
        self._put += len(rows)
        wait_until(lambda: self.count("*", self._headers) == self._put, "the store to take the lines in")

    def count(self, query, headers=None):
        return int(
            self._post("/select/logsql/query", headers, data={"query": f"{query} | count() n"}).json()["n"]
        )

    def wait_for(self, pod, line):
        """Wait until the collector has delivered the pod's line to the store."""
        query = f'kubernetes.pod_name:="{pod}" _msg:="{line}"'
        wait_until(lambda: self.count(query), f"the store to get {line} from {pod}")

    def _post(self, path, headers, **body):
        return httpx.post(
            self._url + path, headers=headers, trust_env=False, timeout=90, **body
        ).raise_for_status()


def _stamp(time):
    return f"{datetime.fromtimestamp(time // 10**9, UTC):%Y-%m-%dT%H:%M:%S}.{time % 10**9:09}Z"


class Loki:
    """Answers queries as Loki does with its default limits.

    A selector sees only the labels in `indexed`. The other fields are metadata.
    """

    names = ("k8s_namespace_name", "k8s_pod_name", "k8s_container_name", "k8s_node_name")
    indexed = ("namespace", "k8s_namespace_name", "job")

    def __init__(self):
        self.entries, self.failures = [], []
        self.fields = {"log_store": "loki", "log_store_tenant": "research", "log_store_secret": "ml:canary"}

    def put(self, entries):
        self.entries += entries

    def answer(self, path, params, headers):
        if self.failures:
            return self.failures.pop()
        if headers.get("Authorization") not in ("Basic bWw6Y2FuYXJ5", "Bearer a-token"):
            return 401, "invalid credentials"
        if headers.get("X-Scope-OrgID") != "research":
            return 401, "no org id"
        if path != "/loki/api/v1/query_range":
            return 404, "404 page not found"
        start, end, limit = int(params["start"]), int(params["end"]), int(params.get("limit", 100))
        if limit > 5000:
            return 400, f"max entries limit per query exceeded, limit > max_entries_limit ({limit} > 5000)"
        if not 0 <= end - start <= 721 * 3600 * 10**9:
            return 400, "the query time range exceeds the limit"
        if not (query := QUERY.fullmatch(params["query"])):
            return 400, "parse error"
        found = sorted(filter(self._matcher(query), self.entries), key=lambda entry: entry[0])
        found = [entry for entry in found if start <= entry[0] < end]
        streams = {}
        for time, text, fields in (found if params.get("direction") == "forward" else found[::-1])[:limit]:
            streams.setdefault(json.dumps(fields, sort_keys=True), []).append([str(time), text])
        result = [{"stream": json.loads(key), "values": streams[key]} for key in sorted(streams)]
        return 200, json.dumps({"status": "success", "data": {"resultType": "streams", "result": result}})

    def _matcher(self, query):
        equal = [(key, json.loads(value)) for key, value in re.findall(MATCHER, query["selector"])]
        stages = [
            (key, sign, json.loads(text or form))
            for text, key, sign, form in re.findall(STAGE, query["stages"])
        ]

        def matches(entry):
            _, text, fields = entry
            return all(key in self.indexed and fields.get(key) == value for key, value in equal) and all(
                bool(re.fullmatch(form, fields.get(key, ""))) == (sign == "=~")
                if key
                else re.search(form, text)
                for key, sign, form in stages
            )

        return matches


@contextmanager
def running_loki():
    loki = Loki()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            url = urlsplit(self.path)
            status, body = loki.answer(url.path, dict(parse_qsl(url.query)), self.headers)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        loki.fields["log_store_url"] = f"http://127.0.0.1:{server.server_port}"
        try:
            yield loki
        finally:
            server.shutdown()
