"""A proxy on loopback before the real API server. It records requests, and makes faults."""

import json
from contextlib import contextmanager

import aiohttp
from aiohttp import web
from anyio.from_thread import start_blocking_portal

from airflow_provider_konduktor.cluster.credentials import Access, Credentials


class Proxy:
    """`lose_reply` and `refuse` take a request, and say whether to do that to it."""

    def __init__(self, portal, kubeconfig):
        self.requests = []
        self.open = {}
        self.lose_reply = self.refuse = lambda request: False
        self._portal = portal
        self._kubeconfig = kubeconfig

    def cut(self):
        """Break every open connection."""
        self._portal.call(
            lambda: [request.transport.abort() for request in list(self.open.values()) if request.transport]
        )

    def watches(self):
        return [
            request.path.rpartition("/")[2]
            for request in list(self.open.values())
            if "watch" in request.query
        ]

    async def start(self):
        self._login, _ = await Credentials(Access(kube_config_path=str(self._kubeconfig))).get()
        self._session = aiohttp.ClientSession(timeout=aiohttp.ClientTimeout())
        self._runner = web.ServerRunner(
            web.Server(self._handle, handler_cancellation=True), shutdown_timeout=0.1
        )
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        cluster = {"server": f"http://127.0.0.1:{self._runner.addresses[0][1]}"}
        self.config = json.dumps(
            {
                "current-context": "proxy",
                "contexts": [{"name": "proxy", "context": {"cluster": "proxy"}}],
                "clusters": [{"name": "proxy", "cluster": cluster}],
            }
        )

    async def stop(self):
        await self._runner.cleanup()
        await self._session.close()

    async def _handle(self, request):
        self.requests.append((request.method, request.path_qs))
        if self.refuse(request):
            return web.Response(status=503, text="down for a test")
        self.open[id(request)] = request
        url, body = self._login.server + request.raw_path, await request.content.read()
        options = {"data": body, "headers": {"Content-Type": request.content_type}, **self._login.options}
        try:
            async with self._session.request(request.method, url, **options) as answer:
                if self.lose_reply(request):
                    return web.Response(status=504)
                response = web.StreamResponse(
                    status=answer.status, headers={"Content-Type": answer.content_type}
                )
                await response.prepare(request)
                async for chunk in answer.content.iter_any():
                    await response.write(chunk)
                return response
        finally:
            del self.open[id(request)]


@contextmanager
def running_proxy(kubeconfig):
    with start_blocking_portal() as portal:
        proxy = Proxy(portal, kubeconfig)
        portal.call(proxy.start)
        try:
            yield proxy
        finally:
            portal.call(proxy.stop)
