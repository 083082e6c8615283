"""Runs a separate cluster for servers, to which a test adds a gateway and real autoscalers."""

import shutil
import ssl
from contextlib import contextmanager

import httpx

from sandbox import gateway, images, keda, lifecycle
from sandbox.layout import Layout
from tests.support.several_nodes import SeveralNodes

IMAGES = (images.PAUSE, "busybox:1.37", "busybox:1.37-musl", "python:3.12-slim")


def request_rate(namespace, route, seconds=10):
    """Return the PromQL for an HTTPRoute's requests per second, including those that found no pod.

    Traefik creates a counter at the first request, so `rate` alone would miss that request.
    """
    counter = f'traefik_router_requests_total{{router=~"httproute-{namespace}-{route}-gw-.*"}}'
    new = f"({counter} unless {counter} offset {seconds}s) / {seconds}"
    return f"sum({new} or rate({counter}[{seconds}s])) or vector(0)"


class ServingCluster(SeveralNodes):
    """The first node runs the control plane and the add-ons, and is cordoned. Pods run on `workers`."""

    prometheus_url = keda.PROMETHEUS_URL

    def add(self, *addons):
        lifecycle.add(self.layout, *addons)

    def client(self, hostname, scheme="https", **options):
        """Return a client whose relative URLs go to `hostname` through the gateway.

        It checks the gateway's certificate against that name and the sandbox's authority.
        """
        port = gateway.host_port(self.layout, scheme)
        tls = ssl.create_default_context(cafile=self.layout.run / "ca.crt")
        options = {"base_url": f"{scheme}://{hostname}", "timeout": 30, "trust_env": False} | options
        return httpx.Client(transport=_ThroughRelay(port, tls), **options)


class _ThroughRelay(httpx.HTTPTransport):
    """Connects to a port on loopback, since the host cannot resolve the gateway's names."""

    def __init__(self, port, tls):
        super().__init__(verify=tls, trust_env=False)
        self._port = port

    def handle_request(self, request):
        relayed = httpx.Request(
            request.method,
            request.url.copy_with(host="127.0.0.1", port=self._port),
            headers=request.headers,
            stream=request.stream,
            extensions={**request.extensions, "sni_hostname": request.url.host},
        )
        return super().handle_request(relayed)


@contextmanager
def serving_cluster(folder, tags=IMAGES, workers=1):
    """Yield a `ServingCluster` whose workers, `node-1` and so on, have the images `tags`."""
    layout = Layout(folder)
    tags = tuple(dict.fromkeys((images.PAUSE, *tags)))
    lifecycle.install(tags)
    with lifecycle.running(layout, [images.PAUSE], quick_autoscaling=True):
        yield ServingCluster(layout, workers, tags)
    shutil.rmtree(layout.node)
