"""Translate queries for VictoriaLogs and Loki, and parse their responses.

Their APIs are described at https://docs.victoriametrics.com/victorialogs/querying/ and
https://grafana.com/docs/loki/latest/reference/loki-http-api/.
"""

import json
import re
from collections.abc import Iterator
from datetime import UTC, datetime

from airflow_provider_konduktor._core.kube.client import Client
from airflow_provider_konduktor._core.kube.pod_logs import nanoseconds
from airflow_provider_konduktor._core.logstore.endpoint import LOKI, StoreEndpoint
from airflow_provider_konduktor._core.logstore.store import Entry, LogStore, Query, Request, Scheme, Span
from airflow_provider_konduktor.exceptions import SpecError

NO_MESSAGE = "missing _msg field"
# VictoriaLogs queries drop these fields, because pod labels make up most of each entry.
UNWANTED = ("_stream", "_stream_id", "kubernetes.pod_labels*", "kubernetes.pod_annotations*")
COLLECTOR_PREFIXES = ("_", "kubernetes.", "k8s.")


def create_store(endpoint: StoreEndpoint, client: Client) -> LogStore:
    """Return the client for the kind of log store that a connection names."""
    return Loki(endpoint, client) if endpoint.kind == LOKI else VictoriaLogs(endpoint, client)


def _kubernetes_scheme(*names: str) -> Scheme:
    return Scheme(*(f"kubernetes.{name}" for name in names))


class VictoriaLogs(LogStore):
    title = "VictoriaLogs"
    default_schemes = (
        # These are the schemes of vlagent and Vector, of OpenTelemetry, and of Fluent Bit.
        _kubernetes_scheme("pod_namespace", "pod_name", "container_name", "pod_node_name"),
        Scheme("k8s.namespace.name", "k8s.pod.name", "k8s.container.name", "k8s.node.name"),
        _kubernetes_scheme("namespace_name", "pod_name", "container_name", "host"),
    )
    page_size = 20_000

    def _request(self, query: Query, span: Span, limit: int, last: bool) -> Request:
        filters = [f"_time:[{_timestamp(span.start)}, {_timestamp(span.end)})"]
        filters += [f"{_quoted(key)}:={_quoted(value)}" for key, value in query.equal.items()]
        filters += [f"{_quoted(key)}:~{_anchored(regex)}" for key, regex in query.like.items()]
        filters += [f"NOT {_quoted(key)}:~{_anchored(regex)}" for key, regex in query.unlike.items()]
        filters += [f"_msg:~{_quoted(query.text)}"] if query.text else []
        needed = [name for scheme in self.schemes for name in scheme]
        unwanted = [glob for glob in UNWANTED if not any(key.startswith(glob.rstrip("*")) for key in needed)]
        pipes = f"delete {', '.join(unwanted)} | sort by (_time{' desc' if last else ''}) limit {limit}"
        tenant_ids = filter(None, self._endpoint.tenant.split(":"))
        headers = dict(zip(("AccountID", "ProjectID"), tenant_ids, strict=False))
        return "/select/logsql/query", {"query": f"{' AND '.join(filters)} | {pipes}"}, headers

    def _parse(self, body: bytes) -> Iterator[Entry]:
        # VictoriaLogs returns a line's bytes unchanged, even if they are not UTF-8.
        for row in filter(None, body.decode(errors="replace").split("\n")):
            fields = json.loads(row, strict=False)
            yield Entry(nanoseconds(fields["_time"]), _text(fields), fields)


def _text(fields: dict[str, str]) -> str:
    """Return the original line of a VictoriaLogs entry.

    A collector parses a JSON line into fields. If no message is left, as with metrics, the JSON is rebuilt.
    """
    if not (message := fields.get("_msg", NO_MESSAGE)).startswith(NO_MESSAGE):
        return message
    own = {key: value for key, value in fields.items() if not key.startswith(COLLECTOR_PREFIXES)}
    return json.dumps(own, ensure_ascii=False) if own else ""


def _timestamp(time_ns: int) -> str:
    return f"{datetime.fromtimestamp(time_ns // 10**9, UTC):%Y-%m-%dT%H:%M:%S}.{time_ns % 10**9:09}Z"


class Loki(LogStore):
    title = "Loki"
    default_schemes = (
        # Promtail and Alloy use the first scheme, and OpenTelemetry the second.
        Scheme("namespace", "pod", "container", "node_name"),
        Scheme("k8s_namespace_name", "k8s_pod_name", "k8s_container_name", "k8s_node_name"),
    )
    # This is a fifth of Loki's default limit on the entries of one response.
    page_size = 1000

    def _request(self, query: Query, span: Span, limit: int, last: bool) -> Request:
        selector = ", ".join(f"{_label(key)}={_quoted(value)}" for key, value in query.equal.items())
        stages = [f"|~ {_quoted(query.text)}"] if query.text else []
        # These are not in the stream selector, which would miss a pod name kept as structured metadata.
        stages += [f"| {_label(key)}=~{_anchored(regex)}" for key, regex in query.like.items()]
        stages += [f"| {_label(key)}!~{_anchored(regex)}" for key, regex in query.unlike.items()]
        logql = " ".join([f"{{{selector}}}", *stages])
        params = {"query": logql, "start": span.start, "end": span.end, "limit": limit}
        params["direction"] = "backward" if last else "forward"
        headers = {"X-Scope-OrgID": self._endpoint.tenant} if self._endpoint.tenant else {}
        return "/loki/api/v1/query_range", params, headers

    def _parse(self, body: bytes) -> Iterator[Entry]:
        for stream in json.loads(body.decode(errors="replace"))["data"]["result"] or ():
            for time, text, *_ in stream["values"]:
                yield Entry(int(time), text, stream["stream"])


def _label(name: str) -> str:
    """Return a label's name after validating it, because LogQL cannot quote names."""
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.A):
        raise SpecError(f"{name!r} cannot name a label of Loki's, which has only letters, digits and _.")
    return name


def _quoted(text: str) -> str:
    """Return a string literal for a query. Both query languages use Go's strings, a superset of JSON's."""
    return json.dumps(text, ensure_ascii=False)


def _anchored(regex: str) -> str:
    """Return the string literal for a regular expression that must match a whole field."""
    return _quoted(f"^(?:{regex})$")
