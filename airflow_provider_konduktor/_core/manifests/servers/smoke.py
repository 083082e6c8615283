"""The request that a server's pod must answer before it gets traffic. scripts/smoke.sh sends it."""

import re

from airflow_provider_konduktor._core.manifests.conventions import HOME, Object
from airflow_provider_konduktor._core.manifests.parts import Part
from airflow_provider_konduktor._core.manifests.pod import TOOLS
from airflow_provider_konduktor._core.manifests.secrets import header_secrets
from airflow_provider_konduktor._core.manifests.servers.probes import HANDLERS
from airflow_provider_konduktor._core.manifests.variables import REPORT_PATH
from airflow_provider_konduktor._core.spec.serving import Smoke
from airflow_provider_konduktor._core.spec.substitution import VARIABLE
from airflow_provider_konduktor._core.spec.text import escape_dollars

# What scripts/smoke.sh writes. The termination log is the one file that is sure to be new after a restart.
PASSED = "smoke passed"
# A probe that fails has its output put in an event.
HAS_PASSED = (
    f"{TOOLS}/grep -q '{PASSED}' {REPORT_PATH} || {{ {TOOLS}/cat {HOME}/state/waiting 2>/dev/null; exit 1; }}"
)


def add_smoke_request(pod: Object, smoke: Smoke, probe_path: str | None, part: Part, stem: str) -> None:
    """Change a server's pod to send the request. Its headers' credentials go to the Secret of `part`."""
    [main] = pod["containers"]
    known = {each["name"] for each in main["env"]}

    def filled(text: str) -> str:
        """The kubelet puts in the variables, so that no secret's value is in the Deployment."""

        def reference(found: re.Match[str]) -> str:
            name = found[1] or found[2]
            return f"$({name})" if name in known else escape_dollars(found[0])

        return re.sub(rf"{VARIABLE.pattern}|\$", reference, text, flags=re.A)

    headers = dict(smoke.headers)
    for header, value in smoke.headers.items():
        # From the end, so that the places of the others stay.
        for start, end in reversed(header_secrets(header, value, known)):
            known.add(name := f"_KONDUKTOR_SMOKE_SECRET_{len(part.values)}")
            main["env"].append({"name": name, "valueFrom": part.keep(stem, name, value[start:end])})
            headers[header] = f"{value[:start]}${{{name}}}{headers[header][end:]}"
    if smoke.body is not None and "content-type" not in map(str.lower, headers):
        headers["Content-Type"] = "application/json"
    texts = {
        "PATH": escape_dollars(smoke.path),
        "AFTER": escape_dollars(probe_path or ""),
        "SECONDS": str(smoke.timeout_seconds),
        "HEADERS": "".join(f"{name}: {filled(value)}\n" for name, value in headers.items()),
        "EXPECT": filled(smoke.expect or ""),
    } | ({} if smoke.body is None else {"BODY": filled(smoke.body)})
    main["env"] += [{"name": f"_KONDUKTOR_SMOKE_{key}", "value": text} for key, text in texts.items()]
    timing = {key: each for key, each in main["startupProbe"].items() if key not in HANDLERS}
    main["startupProbe"] = timing | {"exec": {"command": [f"{TOOLS}/sh", "-c", HAS_PASSED]}}
