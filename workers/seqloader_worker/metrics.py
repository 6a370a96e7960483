"""Prometheus metrics. No name or label comes from a client."""

from prometheus_client import CollectorRegistry, Counter, Gauge, start_http_server

from seqloader.errors import UsageError
from seqloader.transport.addresses import Address
from seqloader.worker.messages import Cost


class Metrics:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        self.clients = self._gauge("clients", "Connected clients")
        self.processes = self._gauge("processes", "Worker processes")
        self.busy = self._gauge("busy_processes", "Worker processes that have a task")
        self.held = self._gauge("held_bytes", "Memory of blocks in the making or on the wire")
        self.orders = self._counter("orders", "Orders answered")
        self.failures = self._counter("failed_orders", "Orders that ran into an error")
        self.steps = self._counter("steps", "Steps sent")
        self.sent = self._counter("sent_bytes", "Bytes of blocks sent, after lz4")
        self.saved = self._counter("lz4_saved_bytes", "Bytes that lz4 saved")
        self.seconds = self._counter("busy_seconds", "Time that processes spent on orders")
        self.hits = self._counter("cache_hits", "Spans served from the cache")
        self.misses = self._counter("cache_misses", "Spans that had to be decoded")
        self.restarts = self._counter("process_restarts", "Processes that were replaced")
        self.refusals = self._counter("refusals", "Messages that were refused")

    def spent(self, cost: Cost) -> None:
        self.orders.inc()
        self.seconds.inc(cost.seconds)
        self.hits.inc(cost.hits)
        self.misses.inc(cost.misses)

    def values(self) -> dict[str, float]:
        samples = (sample for metric in self._registry.collect() for sample in metric.samples)
        return {
            it.name.removeprefix("seqloader_").removesuffix("_total"): it.value
            for it in samples
            if not it.name.endswith("_created")
        }

    def serve(self, address: Address) -> Address:
        try:
            server, _ = start_http_server(address.port, address.host, self._registry)
        except OSError as error:
            raise UsageError(
                f"{address} cannot be bound: {error}. Pass another --metrics."
            ) from error
        return address._replace(port=server.server_port)

    def _gauge(self, name: str, text: str) -> Gauge:
        return Gauge(name, text, namespace="seqloader", registry=self._registry)

    def _counter(self, name: str, text: str) -> Counter:
        return Counter(name, text, namespace="seqloader", registry=self._registry)
