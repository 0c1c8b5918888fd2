"""The controller's Prometheus metrics, and its probes."""

from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from orchestrator.control.loop import Controller
from orchestrator.control.status import status_of
from orchestrator.usage.totals import Counters

_STALLED_S = 120
_STATES = ("desired", "advised", "pending", "starting", "ready", "draining")
_OF_MODELS = {  # metric: field of the status, and help
    "requests_per_second": ("requests_per_s", "Recent arrivals"),
    "ttft_seconds": ("ttft_s", "Recent mean TTFT"),
    "ttft_target_seconds": ("ttft_target_s", "The TTFT target"),
    "itl_seconds": ("itl_s", "Recent mean ITL"),
    "itl_target_seconds": ("itl_target_s", "The ITL target"),
    "attainment_estimate": ("attainment_estimate", "Share of recent requests that met both targets"),
    "attainment_target": ("attainment_target", "The attainment target"),
    "cached_share": ("cached_share", "Share of recent prompt tokens that came from a cache"),
    "traffic_share": ("share", "This variant's share of its public name's requests"),
    "revisions": ("revisions", "More than one during an upgrade"),
}
_OF_CLIENTS = {  # metric: field of the totals, how many of that make one, and help
    "requests": ("requests", 1, "Requests that have ended"),
    "errors": ("errors", 1, "Requests that failed, were refused or were given up"),
    "judged_requests": ("judged", 1, "Requests of which it is known whether they met both targets"),
    "attained_requests": ("attained", 1, "Requests that met both targets"),
    "prompt_tokens": ("prompt_tokens", 1, "Prompt tokens, cached ones included"),
    "cached_tokens": ("cached_tokens", 1, "Prompt tokens that came from a cache"),
    "output_tokens": ("output_tokens", 1, "Answers' tokens"),
    "gpu_seconds": ("gpu_ms", 1000, "Share of the pools' GPU time, added each minute"),
    "cost": ("cost_millionths", 10**6, "That time, at the spec's prices"),
}


class _Collector(Collector):
    def __init__(self, controller: Controller) -> None:
        self._controller = controller

    def collect(self) -> Iterator[Metric]:
        observed = self._controller.observed
        is_leader = bool(observed and observed.is_leader and not self._controller.failure)
        yield GaugeMetricFamily(
            "trimtab_leader", "1 on the controller that acts; only it has the other gauges", is_leader
        )
        if not (observed and is_leader):
            return
        status = status_of(self._controller)
        yield GaugeMetricFamily(
            "trimtab_spec_refused", "1 while the newest spec is refused", "spec" in observed.problems
        )
        yield GaugeMetricFamily("trimtab_problems", "How many `status` lists", len(status.problems))
        failed = GaugeMetricFamily(
            "trimtab_upgrade_failed", "1 while its newest revision is given up", labels=["model"]
        )
        for model_name in status.models:
            failed.add_metric([model_name], f"upgrade of {model_name}" in observed.problems)
        yield failed
        out = GaugeMetricFamily("trimtab_shared_cache_out", "1 while its shared cache fails", labels=["model"])
        for model_name in status.models:
            out.add_metric([model_name], f"shared cache of {model_name}" in observed.problems)
        yield out
        yield GaugeMetricFamily(
            "trimtab_gateway_faults",
            "Gateways that are missing, cut off or behind",
            len(self._controller.gateway_faults),
        )
        failing = GaugeMetricFamily("trimtab_requests_failing", "1 while most of its requests fail", labels=["model"])
        failing_models = self._controller.failing_models()
        for model_name in status.models:
            failing.add_metric([model_name], model_name in failing_models)
        yield failing
        yield GaugeMetricFamily("trimtab_gpus", "GPUs in use", status.gpus)
        for name, (field, meaning) in _OF_MODELS.items():
            gauge = GaugeMetricFamily(f"trimtab_{name}", meaning, labels=["model"])
            for model_name, model in status.models.items():
                if not model.DESCRIPTOR.fields_by_name[field].has_presence or model.HasField(field):
                    gauge.add_metric([model_name], getattr(model, field))
            yield gauge
        workers = GaugeMetricFamily("trimtab_pool_workers", "Workers", labels=["model", "role", "state"])
        reasons = GaugeMetricFamily(
            "trimtab_pool_reason", "Why a pool has its size", labels=["model", "role", "reason"]
        )
        waiting = GaugeMetricFamily("trimtab_pool_waiting_requests", "Queued requests", labels=["model", "role"])
        joined = CounterMetricFamily(
            "trimtab_role_changes", "Workers that have joined a pool from the other", labels=["model", "role"]
        )
        for model_name, model in status.models.items():
            for role, pool in model.pools.items():
                if pool.HasField("role_changes"):
                    joined.add_metric([model_name, role], pool.role_changes)
                reasons.add_metric([model_name, role, pool.reason], 1)
                waiting.add_metric([model_name, role], pool.waiting)
                for state in _STATES:
                    workers.add_metric([model_name, role, state], getattr(pool, state))
        yield from (workers, reasons, waiting, joined)
        yield from _usage(self._controller.usage_collector.counters)


def _usage(counters: Counters) -> Iterator[Metric]:
    for name, (field, unit, meaning) in _OF_CLIENTS.items():
        counter = CounterMetricFamily(f"trimtab_client_{name}", meaning, labels=["client", "model"])
        for client, models in counters.rows.items():
            for model, totals in models.items():
                counter.add_metric([client, model], getattr(totals, field) / unit)
        yield counter


@asynccontextmanager
async def serve_metrics(
    controller: Controller, host: str | None, port: int, routes: Sequence[web.RouteDef] = ()
) -> AsyncIterator[None]:
    registry = CollectorRegistry()
    registry.register(_Collector(controller))
    ProcessCollector(registry=registry)

    async def metrics(_: web.Request) -> web.Response:
        return web.Response(body=generate_latest(registry), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def live(_: web.Request) -> web.Response:
        return web.Response(status=200 if controller.clock.monotonic() - controller.ticked_s < _STALLED_S else 503)

    application = web.Application()
    application.add_routes([web.get("/metrics", metrics), web.get("/live", live), *routes])
    runner = web.AppRunner(application, access_log=None)
    await runner.setup()
    try:
        await web.TCPSite(runner, host, port).start()
        yield
    finally:
        await runner.cleanup()
