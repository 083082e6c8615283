"""This module configures the request that a server's pod must answer before it gets traffic.

scripts/smoke.sh sends the request, and the startup probe passes once that script has succeeded.
"""

import re

from airflow_provider_konduktor._core.manifests.conventions import HOME, Object
from airflow_provider_konduktor._core.manifests.parts import Part
from airflow_provider_konduktor._core.manifests.pod import TOOLS
from airflow_provider_konduktor._core.manifests.secrets import header_secrets
from airflow_provider_konduktor._core.manifests.servers.probes import without_handler
from airflow_provider_konduktor._core.manifests.variables import REPORT_PATH
from airflow_provider_konduktor._core.spec.serving import Smoke
from airflow_provider_konduktor._core.spec.substitution import VARIABLE
from airflow_provider_konduktor._core.spec.text import escape_dollars

# scripts/smoke.sh writes this to the termination log, the only file that is sure to be new after a restart.
PASSED = "smoke passed"
# Kubernetes puts a failed probe's output in an event, so the probe prints what the script is waiting for.
HAS_PASSED = (
    f"{TOOLS}/grep -q '{PASSED}' {REPORT_PATH} || {{ {TOOLS}/cat {HOME}/state/waiting 2>/dev/null; exit 1; }}"
)


def add_smoke_request(pod: Object, smoke: Smoke, probe_path: str | None, part: Part, stem: str) -> None:
    """Add the request to a server's pod, and move the credentials in its headers to `part`'s Secret."""
    [main] = pod["containers"]
    env_names = {each["name"] for each in main["env"]}

    def with_references(text: str) -> str:
        """Rewrite $NAME as $(NAME) for the kubelet to expand, so that the Deployment holds no secret."""

        def reference(found: re.Match[str]) -> str:
            name = found[1] or found[2]
            return f"$({name})" if name in env_names else escape_dollars(found[0])

        return re.sub(rf"{VARIABLE.pattern}|\$", reference, text, flags=re.A)

    headers = dict(smoke.headers)
    for header, value in smoke.headers.items():
        # Replace from the end, so that the earlier offsets stay valid.
        for start, end in reversed(header_secrets(header, value, env_names)):
            name = f"_KONDUKTOR_SMOKE_SECRET_{len(part.values)}"
            env_names.add(name)
            main["env"].append({"name": name, "valueFrom": part.add_secret(stem, name, value[start:end])})
            headers[header] = f"{value[:start]}${{{name}}}{headers[header][end:]}"
    if smoke.body is not None and "content-type" not in map(str.lower, headers):
        headers["Content-Type"] = "application/json"
    header_lines = (f"{name}: {with_references(value)}\n" for name, value in headers.items())
    settings = {
        "_KONDUKTOR_SMOKE_PATH": escape_dollars(smoke.path),
        "_KONDUKTOR_SMOKE_AFTER": escape_dollars(probe_path or ""),
        "_KONDUKTOR_SMOKE_SECONDS": str(smoke.timeout_seconds),
        "_KONDUKTOR_SMOKE_HEADERS": "".join(header_lines),
        "_KONDUKTOR_SMOKE_EXPECT": with_references(smoke.expect or ""),
    }
    if smoke.body is not None:
        settings["_KONDUKTOR_SMOKE_BODY"] = with_references(smoke.body)
    main["env"] += [{"name": key, "value": text} for key, text in settings.items()]
    timing = without_handler(main["startupProbe"])
    main["startupProbe"] = timing | {"exec": {"command": [f"{TOOLS}/sh", "-c", HAS_PASSED]}}
