"""Forward connections from a socket on the host's loopback to a port inside the node."""

import socket
import threading
from contextlib import suppress


def start(listener: socket.socket, port: int) -> None:
    """Forward each connection to `listener` to `port` on the node's loopback, in background threads.

    A socket stays in the network namespace that created it, so `listener` still accepts connections from the
    host.
    """
    threading.Thread(target=_accept, args=(listener, port), daemon=True).start()


def _accept(listener: socket.socket, port: int) -> None:
    while True:
        outside, _ = listener.accept()
        threading.Thread(target=_forward, args=(outside, port), daemon=True).start()


def _forward(outside: socket.socket, port: int) -> None:
    with suppress(OSError), outside, socket.create_connection(("127.0.0.1", port)) as inside:
        replies = threading.Thread(target=_copy, args=(inside, outside), daemon=True)
        replies.start()
        _copy(outside, inside)
        replies.join()


def _copy(source: socket.socket, target: socket.socket) -> None:
    with suppress(OSError):
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(1 << 18):
            target.sendall(data)
    with suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)
