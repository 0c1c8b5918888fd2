"""Holds the gateway's requests for a model that has scaled to zero, until it serves.

Envoy asks through its external authorization calls, only while a model is idle, and sends only the headers.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from typing import Any

import grpc
from envoy.service.auth.v3 import external_auth_pb2
from google.protobuf.json_format import ParseDict

from orchestrator.backends.base import ObservedState
from orchestrator.pools import PoolKey
from orchestrator.scaling.decision import Decision
from orchestrator.scaling.observation import Observation
from orchestrator.scaling.policy import State

_NOTICE_S = 10  # by which the gateway must ask for each request before the pools may be emptied
_RETRY_AFTER_S = 30


class Waker:
    def __init__(self, serves: Callable[[str, list[str]], Awaitable[bool]]) -> None:
        """`serves` asks a frontend whether it has found the workers for these names."""
        self.in_use: set[str] = set()  # the models whose requests need not be asked about
        self._serves = serves
        self._serving: defaultdict[str, asyncio.Event] = defaultdict(asyncio.Event)
        self._waiting, self._asked = Counter[str](), Counter[str]()
        self._found: set[str] = set()  # by all their frontends, at the last tick

    async def admit(self, model: str, timeout_s: float) -> bool:
        self._asked[model] += 1
        self._waiting[model] += 1
        try:
            async with asyncio.timeout(timeout_s):
                return await self._serving[model].wait()
        except TimeoutError:
            return False
        finally:
            self._waiting[model] -= 1

    def added_to(self, observation: Observation) -> Observation:
        """No request may be admitted between this and `close_emptied`."""
        held, self._asked = self._waiting | self._asked, Counter()
        models = {name: replace(seen, held=seen.held + held[name]) for name, seen in observation.models.items()}
        return replace(observation, models=models)

    def close_emptied(self, decision: Decision, observed: ObservedState) -> None:
        for name, serving in observed.fleet.items():
            if not all(pool.ready and decision[PoolKey(name, role)].desired for role, pool in serving.pools.items()):
                self._serving[name].clear()

    async def open_ready(self, decision: Decision, observed: ObservedState, state: State) -> None:
        sleepers: Mapping[str, float] = {n: m.idle_after for n, m in observed.spec.models.items() if m.scales_to_zero}
        found = set()
        for name in sleepers:
            serving, is_open = observed.fleet[name], self._serving[name].is_set()
            is_up = all(pool.ready and decision[PoolKey(name, role)].desired for role, pool in serving.pools.items())
            frontends = [*serving.frontends, *serving.batch_frontends] if is_up and not is_open else []
            if frontends and all(await asyncio.gather(*(self._serves(url, serving.served_names) for url in frontends))):
                found.add(name)
        # A frontend says so a moment before its prefill router takes requests, so it must say so twice.
        for name in found & self._found:
            self._serving[name].set()
        self._found = found
        self.in_use = {
            name
            for name, idle_after_s in sleepers.items()
            if self._serving[name].is_set() and (state[name].idle_s or 0) < idle_after_s - _NOTICE_S
            if state[name].idle_s is not None
        }


class Admission:
    def __init__(self, waker: Waker) -> None:
        self._waker = waker

    async def Check(self, request: Any, _: Any) -> Any:
        about = request.attributes.context_extensions
        if await self._waker.admit(about["model"], float(about["timeout_s"])):
            return external_auth_pb2.CheckResponse()
        refusal = {
            "status": {"code": 503},
            "headers": [{"header": {"key": "retry-after", "value": str(_RETRY_AFTER_S)}}],
            "body": f"This model was idle, and has not started within {float(about['timeout_s']):g} s. Try again.",
        }
        fields = {"status": {"code": grpc.StatusCode.UNAVAILABLE.value[0]}, "denied_response": refusal}
        return ParseDict(fields, external_auth_pb2.CheckResponse())
