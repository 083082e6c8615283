"""The sandbox's object stores: an S3 that checks credentials, and a Google Cloud Storage that does not."""

import json
import secrets
import socket
import threading
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

from sandbox import controllers, programs, relay
from sandbox.isolation import NODE_ADDRESS
from sandbox.layout import Layout

S3_PORT = 8333
BUCKET = "sandbox"
# There is one listener each for S3, Google Cloud Storage (GCS), and the OAuth token server for GCS clients.
LISTENERS = 3
# SeaweedFS creates sockets at fixed paths in /tmp, so it gets a private /tmp. Its data and its program may
# be under the host's /tmp, so they are bind-mounted elsewhere first.
PRIVATE_TMP_SCRIPT = """
    mkdir -p /run/s3/data /run/s3/program
    mount --bind "$1" /run/s3/data
    mount --bind "$2" /run/s3/program
    mount -t tmpfs tmpfs /tmp
    shift 2
    cd /run/s3/data
    exec /run/s3/program/bin/weed "$@"
"""


@dataclass(frozen=True)
class Buckets:
    """The ports and credentials of the object stores, each of which has a bucket named `sandbox`.

    All three ports are on the host's loopback. `gcs_port` and `token_port` have the same numbers inside the
    node, because those addresses appear in the GCS server's links and in a service account's key.

    Attributes:
        secrets: The secret key for each S3 access key. "writer" may do anything, and "reader" may only read.
    """

    s3_port: int
    gcs_port: int
    token_port: int
    secrets: dict[str, str]

    @classmethod
    def of(cls, layout: Layout) -> "Buckets":
        """Read the ports and credentials of the running sandbox."""
        return cls(**json.loads((layout.run / "buckets.json").read_text()))

    def aws_connection(self, key: str = "writer") -> dict[str, object]:
        """Return the fields of an Airflow connection to the sandbox's S3, with the access key `key`."""
        extra = {
            "endpoint_url": f"http://127.0.0.1:{self.s3_port}",
            "pod_endpoint_url": f"http://{NODE_ADDRESS}:{S3_PORT}",
            "region_name": "us-east-1",
        }
        return {"conn_type": "aws", "login": key, "password": self.secrets[key], "extra": extra}


def open_ports(layout: Layout, listeners: Sequence[socket.socket]) -> None:
    """Relay the stores' ports, generate their credentials, and start the token server.

    This runs inside the node. `listeners` are on the host's loopback.
    """
    ports = [listener.getsockname()[1] for listener in listeners]
    for listener, port in zip(listeners, (S3_PORT, *ports[1:]), strict=True):
        relay.start(listener, port)
    keys = {key: secrets.token_hex(20) for key in ("writer", "reader")}
    buckets = Buckets(ports[0], ports[1], ports[2], keys)
    (layout.run / "buckets.json").write_text(json.dumps(asdict(buckets)))
    server = ThreadingHTTPServer(("127.0.0.1", buckets.token_port), _TokenHandler)
    threading.Thread(target=server.serve_forever, daemon=True).start()


class _TokenHandler(BaseHTTPRequestHandler):
    """Answers every OAuth token request with the same fake token."""

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(b'{"access_token": "sandbox", "token_type": "Bearer", "expires_in": 3600}')

    def log_message(self, *_: object) -> None:
        pass


def s3_commands(layout: Layout) -> dict[str, list[str]]:
    """Write SeaweedFS's configuration, and return its commands by the names of their logs."""
    actions = {"writer": ["Admin", "Read", "Write", "List"], "reader": ["Read", "List"]}
    identities: list[dict[str, object]] = [
        {"name": key, "credentials": [{"accessKey": key, "secretKey": secret}], "actions": actions[key]}
        for key, secret in Buckets.of(layout).secrets.items()
    ]
    identities.append({"name": "anonymous", "actions": ["Read:public", "List:public"]})
    folder = _make_folder(layout, "s3")
    (folder / "identities.json").write_text(json.dumps({"identities": identities}))
    weed = [
        "unshare",
        "--mount",
        "sh",
        "-ec",
        PRIVATE_TMP_SCRIPT,
        "s3",
        str(folder),
        str(programs.seaweedfs()),
    ]
    volumes = [
        "-dir=/run/s3/data",
        "-master.peers=none",
        "-master.volumeSizeLimitMB=1024",
        "-volume.max=200",
        "-volume.minFreeSpace=100MiB",
    ]
    gateway = [
        # This is exactly how the master writes its own address. It redirects any other form, and before
        # SeaweedFS 4.21 a race in that redirect can keep two cores busy forever. A single process that is
        # both master and filer cannot be given the address, so there are two processes.
        "-master=127.0.0.1:9333.19333",
        "-ip.bind=0.0.0.0",
        "-s3",
        f"-s3.port={S3_PORT}",
        "-s3.port.iceberg=0",
        "-s3.config=/run/s3/data/identities.json",
    ]
    return {
        "s3-volumes": [*weed, "server", "-ip=127.0.0.1", *volumes],
        "s3": [*weed, "filer", "-ip=127.0.0.1", *gateway],
    }


def make_s3_buckets() -> bool:
    """Try to create the S3 buckets, and return whether that worked.

    SeaweedFS treats a folder as a bucket, so writing a file both creates one and shows that the server is
    ready.
    """
    try:
        for bucket in (BUCKET, "public"):
            url = f"http://127.0.0.1:8888/buckets/{bucket}/.ready"
            build_opener(ProxyHandler({})).open(Request(url, b"ready", method="PUT"), timeout=30).close()
    except OSError:
        return False
    return True


def gcs_command(layout: Layout) -> list[str]:
    port, folder = Buckets.of(layout).gcs_port, _make_folder(layout, "gcs")
    (folder / BUCKET).mkdir()
    return [
        str(controllers.fake_gcs_server() / "fake-gcs-server"),
        "-scheme=http",
        "-backend=memory",
        f"-data={folder}",
        f"-port={port}",
        f"-public-host=127.0.0.1:{port}",
        f"-external-url=http://127.0.0.1:{port}",
    ]


def _make_folder(layout: Layout, name: str) -> Path:
    (layout.run / name).mkdir()
    return layout.run / name
