"""Run a command in a container, over the API server's WebSocket protocol.

Each message begins with the number of a stream: 0 to 2 for the standard streams, 3 for the final status, and
4 for the terminal's size. A message of 255 and a stream's number closes that stream.
"""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass

import aiohttp

from airflow_provider_konduktor._core.kube.client import Client
from airflow_provider_konduktor.exceptions import ClusterError

STDIN, STDOUT, STDERR, STATUS, RESIZE, CLOSE = 0, 1, 2, 3, 4, 255
# Only version 5, from Kubernetes 1.30, can close standard input.
PROTOCOLS = ("v5.channel.k8s.io", "v4.channel.k8s.io")


@dataclass(frozen=True)
class Streams:
    """The local end of the command's streams.

    Attributes:
        read: Yields the messages to send, each with its stream's number.
        write: Takes STDOUT or STDERR, and the bytes that came.
    """

    read: Callable[[], AsyncIterator[tuple[int, bytes]]]
    write: Callable[[int, bytes], None]
    is_terminal: bool


async def execute(
    client: Client, namespace: str, pod: str, container: str, command: Sequence[str], streams: Streams
) -> int:
    """Run the command until it ends, and return its exit code."""
    flags = ("stdin", "stdout", "tty" if streams.is_terminal else "stderr")
    params = [
        ("container", container),
        *((flag, "true") for flag in flags),
        *(("command", word) for word in command),
    ]
    async with client.websocket(
        await client.path("Pod", namespace, pod) + "/exec", params, PROTOCOLS
    ) as socket:
        sender = asyncio.create_task(_send(socket, streams))
        try:
            async for message in socket:
                if message.type != aiohttp.WSMsgType.BINARY or len(message.data) < 2:
                    continue
                if message.data[0] == STATUS:
                    return _exit_code(json.loads(message.data[1:]))
                streams.write(message.data[0], message.data[1:])
        finally:
            sender.cancel()
            await asyncio.gather(sender, return_exceptions=True)
    raise ClusterError(f"The connection to the pod {pod} ended before the command did.")


async def _send(socket: aiohttp.ClientWebSocketResponse, streams: Streams) -> None:
    async for stream, data in streams.read():
        await socket.send_bytes(bytes([stream]) + data)
    if socket.protocol == PROTOCOLS[0]:
        await socket.send_bytes(bytes([CLOSE, STDIN]))


def _exit_code(status: dict[str, object]) -> int:
    if status.get("status") == "Success":
        return 0
    details = status.get("details")
    for cause in details.get("causes", ()) if isinstance(details, dict) else ():
        if cause.get("reason") == "ExitCode":
            return int(cause["message"])
    raise ClusterError(f"The command could not be run: {status.get('message')}")
