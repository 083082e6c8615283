"""VictoriaLogs: https://docs.victoriametrics.com/victorialogs/querying/"""

import json
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from airflow_provider_konduktor._core.kube.pod_logs import nanoseconds
from airflow_provider_konduktor._core.logstore.store import (
    SECOND,
    Entry,
    LogStore,
    Query,
    Scheme,
    Span,
    quoted,
)

NO_MESSAGE = "missing _msg field"
# Pod labels are most of each entry.
UNWANTED = ("_stream", "_stream_id", "kubernetes.pod_labels*", "kubernetes.pod_annotations*")
OF_COLLECTORS = ("_", "kubernetes.", "k8s.")


class VictoriaLogs(LogStore):
    title = "VictoriaLogs"
    usual_schemes = (
        # vlagent and Vector; OpenTelemetry; Fluent Bit.
        Scheme(
            *(f"kubernetes.{key}" for key in ("pod_namespace", "pod_name", "container_name", "pod_node_name"))
        ),
        Scheme("k8s.namespace.name", "k8s.pod.name", "k8s.container.name", "k8s.node.name"),
        Scheme(*(f"kubernetes.{key}" for key in ("namespace_name", "pod_name", "container_name", "host"))),
    )
    page_size = 20_000

    def _request(self, query: Query, span: Span, limit: int, last: bool) -> tuple[str, dict[str, Any]]:
        filters = [
            f"_time:[{_stamp(span.start)}, {_stamp(span.end)})",
            *(f"{quoted(key)}:={quoted(value)}" for key, value in query.equal.items()),
            *(f"{quoted(key)}:~{quoted(f'^(?:{form})$')}" for key, form in query.like.items()),
            *(f"NOT {quoted(key)}:~{quoted(f'^(?:{form})$')}" for key, form in query.unlike.items()),
            *([f"_msg:~{quoted(query.text)}"] if query.text else ()),
        ]
        kept = [name for scheme in self.schemes for name in scheme]
        unwanted = [each for each in UNWANTED if not any(name.startswith(each.rstrip("*")) for name in kept)]
        pipes = f"delete {', '.join(unwanted)} | sort by (_time{' desc' * last}) limit {limit}"
        return "/select/logsql/query", {"query": f"{' AND '.join(filters)} | {pipes}"}

    def _headers(self) -> dict[str, str]:
        return dict(
            zip(("AccountID", "ProjectID"), filter(None, self._place.tenant.split(":")), strict=False)
        )

    def _entries(self, body: bytes) -> Iterator[Entry]:
        # It passes on a line's bytes as they are, UTF-8 or not.
        for row in filter(None, body.decode(errors="replace").split("\n")):
            fields = json.loads(row, strict=False)
            yield Entry(nanoseconds(fields["_time"]), _text(fields), fields)


def _text(fields: dict[str, str]) -> str:
    """A collector takes a line of JSON apart. One with no message, such as metrics, is put together."""
    if not (message := fields.get("_msg", NO_MESSAGE)).startswith(NO_MESSAGE):
        return message
    own = {key: value for key, value in fields.items() if not key.startswith(OF_COLLECTORS)}
    return json.dumps(own, ensure_ascii=False) if own else ""


def _stamp(time: int) -> str:
    return f"{datetime.fromtimestamp(time // SECOND, UTC):%Y-%m-%dT%H:%M:%S}.{time % SECOND:09}Z"
