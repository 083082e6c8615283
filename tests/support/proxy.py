"""Provides a proxy on loopback in front of the real API server, which records requests and injects faults."""

import asyncio
import functools
import json
from contextlib import contextmanager, suppress

import aiohttp
from aiohttp import web
from anyio.from_thread import start_blocking_portal
from yarl import URL

from airflow_provider_konduktor._core.kube.credentials import Credentials, CredentialSource


class Proxy:
    """Forwards requests to the API server. Each attribute below is a function that takes a request.

    Attributes:
        refuse: Whether to answer 503.
        answer: A response to give in the server's place, or None.
        lose_reply: Whether to forward the request, and then answer 504.
        hold: Whether to hold the request until `release`, "before" or "after" the server has acted on it.
        limit: After how many bytes of the answer to break the connection, or None.
    """

    def __init__(self, portal, kubeconfig):
        self.open = {}
        self._portal = portal
        self._kubeconfig = kubeconfig
        self._muted = set()
        self._closing = {}
        self._releases = {}
        self.reset()

    def reset(self):
        self.requests, self.succeeded, self.held = [], [], []
        self.lose_reply = self.refuse = self.answer = self.hold = self.limit = lambda request: None

    def cut(self, which=lambda request: True):
        """Break open connections."""
        self._portal.call(lambda: [each.transport.abort() for each in self._open(which) if each.transport])

    def close(self, which):
        """End open responses early but cleanly, as if the server had no more to send."""
        self._portal.call(lambda: [self._closing[id(each)]() for each in self._open(which)])

    def mute(self, which=lambda request: True):
        """Leave open connections open, and send nothing more on them."""
        self._muted |= set(map(id, self._open(which)))

    def release(self, request):
        """Let a held request continue. It reaches the server even if its sender has died."""
        self._portal.call(self._releases[id(request)].set)

    def _open(self, which):
        return [request for request in list(self.open.values()) if which(request)]

    def watches(self):
        """Return the resource of each open watch that the server has answered."""
        return [each.path.rpartition("/")[2] for each in self._open(is_watch) if id(each) in self._closing]

    async def start(self, tls):
        self._login, self._auth_headers = await Credentials(
            CredentialSource(kube_config_path=str(self._kubeconfig))
        ).get()
        self._session = aiohttp.ClientSession(
            timeout=aiohttp.ClientTimeout(), connector=aiohttp.TCPConnector(limit=0)
        )
        self._runner = web.ServerRunner(
            web.Server(self._handle, handler_cancellation=True, access_log=None), shutdown_timeout=0.1
        )
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, ssl_context=tls).start()
        self.port = self._runner.addresses[0][1]
        self.config = kubeconfig_for(self.port)

    async def stop(self):
        await self._runner.cleanup()
        await self._session.close()

    async def _handle(self, request):
        self.requests.append((request.method, request.path_qs))
        if self.refuse(request):
            return web.Response(status=503, text="down for a test")
        if (instead := self.answer(request)) is not None:
            return instead
        self.open[id(request)] = request
        try:
            body, hold = await request.content.read(), self.hold(request)
            sending = asyncio.ensure_future(self._send(request, body, hold))
            async with await (asyncio.shield(sending) if hold else sending) as answer:
                if self.lose_reply(request):
                    return web.Response(status=504)
                return await self._relay(request, answer)
        except ConnectionResetError:  # The connection was cut, or the sender was killed.
            return web.Response(status=502)
        finally:
            del self.open[id(request)]
            self._closing.pop(id(request), None)
            self._muted.discard(id(request))

    async def _send(self, request, body, hold):
        headers = self._auth_headers | {
            "Content-Type": request.headers.get("Content-Type", "application/json"),
            "Accept": request.headers.get("Accept", "*/*"),
        }
        url, options = URL(self._login.server + request.raw_path, encoded=True), self._login.options
        if hold == "before":
            await self._wait_for_release(request)
        answer = await self._session.request(request.method, url, data=body, headers=headers, **options)
        if answer.ok:
            self.succeeded.append((request.method, request.path))
        if hold == "after":
            await self._wait_for_release(request)
        return answer

    async def _wait_for_release(self, request):
        self._releases[id(request)] = released = asyncio.Event()
        self.held.append(request)
        await released.wait()

    async def _relay(self, request, answer):
        response = web.StreamResponse(status=answer.status, headers={"Content-Type": answer.content_type})
        await response.prepare(request)
        self._closing[id(request)] = functools.partial(answer.content.set_exception, EOFError())
        with suppress(EOFError):
            await self._copy(request, answer, response)
        answer.close()
        return response

    async def _copy(self, request, answer, response):
        left = self.limit(request)
        async for chunk in answer.content.iter_any():
            if id(request) in self._muted:
                break
            await response.write(chunk[:left])
            if left is not None and (left := left - len(chunk)) <= 0:
                request.transport.close()
                break
        if id(request) in self._muted:
            await asyncio.Future()


def kubeconfig_for(port):
    """Return the text of a kubeconfig for a plain HTTP server on loopback."""
    return json.dumps(
        {
            "current-context": "proxy",
            "contexts": [{"name": "proxy", "context": {"cluster": "proxy"}}],
            "clusters": [{"name": "proxy", "cluster": {"server": f"http://127.0.0.1:{port}"}}],
        }
    )


def status(code, message="", **headers):
    """Return a response with a Status object, as the API server would send it."""
    return web.json_response(
        {"kind": "Status", "code": code, "message": message}, status=code, headers=headers
    )


def is_log(request):
    return request.path.endswith("/log")


def is_watch(request):
    return "watch" in request.query


@contextmanager
def running_proxy(kubeconfig, tls=None):
    with start_blocking_portal() as portal:
        proxy = Proxy(portal, kubeconfig)
        portal.call(proxy.start, tls)
        try:
            yield proxy
        finally:
            portal.call(proxy.stop)
