"""The real controller and its API's handlers, in virtual time, over an in-memory backend."""

import asyncio
from dataclasses import replace

from orchestrator.backends.base import ObservedState
from orchestrator.control.api import control_pb2
from orchestrator.control.api.service import ControlService
from orchestrator.control.loop import Controller
from orchestrator.control.status import status_of
from orchestrator.control.usage_collector import UsageCollector
from orchestrator.errors import TrimtabError
from orchestrator.gateway.waking import Waker
from orchestrator.pools import PoolKey, Serving
from orchestrator.scaling.observation import Observation, Outcomes
from orchestrator.spec.model import Spec
from orchestrator.usage.record import record_of
from orchestrator.usage.reports import GatewayReport
from tests.support.fleet import Fleet, Pool

EPOCH_S = 1_800_000_000
STARTUP_S = 10


def model(prefill=1, decode=1, **keys):
    pools = {"prefill": {"initial": prefill, "max": 12}, "decode": {"initial": decode, "max": 12}}
    return {"source": "org/model", "targets": {"ttft": "2s", "itl": "50ms"}, "pools": pools} | keys


class InMemoryBackend:
    """Also the state store, the signals and the clock. A worker serves about 5 requests a second."""

    def __init__(self, spec):
        self.spec, self.documents, self.events = spec, {}, []
        self.is_leader, self.may_shrink, self.problems, self.outage = True, True, {}, None
        self.rates, self.distortions = {}, {}  # by model
        self.fleet = Fleet(models=list(spec.models))
        self.fleet.pools = {key: Pool(pool.initial_size) for key, pool in spec.pools()}

    def time(self):
        return EPOCH_S + self.fleet.now_s

    def monotonic(self):
        return self.fleet.now_s

    async def look(self):
        if self.outage:
            raise TrimtabError(self.outage)
        fleet = {name: self._serving(name) for name in self.spec.models}
        return ObservedState(self.spec, fleet, self.problems, self.is_leader, self.may_shrink)

    def _serving(self, name):
        pools = {key.role: pool.counts() for key, pool in self.fleet.pools.items() if key.model == name}
        return Serving([name], [f"http://{name}"], pools, {}, [name], [])

    async def observe(self, fleet, spec, now_s):
        seen = {name: self.fleet.serve(name, self.rates.get(name, 0)) for name in fleet}
        return Observation(now_s, {name: self.distortions.get(name, lambda it: it)(seen[name]) for name in seen})

    async def resize(self, decision):
        for key, pool in decision.items():
            self.fleet.pools[key].resize(pool.desired, self.fleet.now_s, STARTUP_S)

    async def write(self, name, text):
        self.documents[name] = text

    async def read(self, name):
        return self.documents.get(name)

    def locate(self, name):
        return f"the place of {name}"

    async def announce(self, text, *, is_warning):
        self.events.append(text)


class Refused(Exception):
    pass


class _Call:
    async def abort(self, code, message):
        raise Refused(message)


class ControlPlane:
    def __init__(self, models=None, **top):
        self.backend = InMemoryBackend(Spec.model_validate({"models": models or {"m": model()}} | top))
        self.shares = {}  # as the gateway last heard them, by variant
        self.restart()

    def restart(self):
        async def serves(url, names):
            return True

        self.waker = Waker(serves)
        usage_collector = UsageCollector(self.backend, None, self.backend.time)  # which stores nothing unless it is run
        self.controller = Controller(
            self.backend, self.backend, self.backend, self.waker, usage_collector, self._feed_gateway, self.backend
        )

    def _feed_gateway(self, observed, shares, tenants):
        self.shares = {variant: share for variants in shares.values() for variant, share in variants.items()}

    def change_spec(self, models, **top):
        self.backend.spec = Spec.model_validate({"models": models} | top)

    def run(self, seconds, rate=0):
        """`rate` requests a second are split between the variants."""

        async def ticks():
            for _ in range(seconds):
                self.backend.fleet.now_s += 1
                self.backend.rates = {variant: rate * share for variant, share in self.shares.items()}
                await self.controller.reconcile()

        asyncio.run(ticks())

    def call(self, method, **fields):
        request = getattr(control_pb2, f"{method}Request")(**fields)
        return asyncio.run(getattr(ControlService(self.controller, None), method)(request, _Call()))

    @property
    def status(self):
        return status_of(self.controller)

    def sizes(self, name="m"):
        return {role: self.backend.fleet.pools[PoolKey(name, role)].counts().desired for role in ("prefill", "decode")}

    def pool(self, role, name="m"):
        return self.status.models[name].pools[role]

    def distort_traffic(self, name, change):
        """`change` gives the fields to replace."""
        self.backend.distortions[name] = lambda seen: replace(
            seen, traffic=replace(seen.traffic, **change(seen.traffic))
        )

    def distort_outcomes(self, name, change):
        self.backend.distortions[name] = lambda seen: replace(seen, outcomes=change(seen.outcomes or Outcomes()))

    def end_request(self, **fields):
        """As a gateway reports it."""
        tenants, now_s = self.controller.usage_collector.tenants, self.backend.time()
        report = GatewayReport(now_s * 1000, cluster="m", **fields)
        tenants.note(report, record_of(report, self.backend.spec), now_s)
