"""What each call of the control API does."""

import asyncio
import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, TypeVar

import aiohttp
import grpc

from orchestrator.backends.base import ObservedState
from orchestrator.control.api import control_pb2 as messages
from orchestrator.control.api.usage import (
    PAGE_RECORDS,
    history_message,
    record_message,
    span_asked_for,
    span_of,
    usage_message,
)
from orchestrator.control.loop import Controller
from orchestrator.control.overrides import Overrides, Pin
from orchestrator.control.rollouts import abort, start
from orchestrator.control.status import status_of
from orchestrator.control.verify.checks import findings
from orchestrator.control.verify.evidence import gather_evidence
from orchestrator.control.verify.front_door import through_the_gateways
from orchestrator.errors import InputError, TrimtabError
from orchestrator.gateway.feed import GatewayFeed
from orchestrator.pools import Role, Worker
from orchestrator.scaling.observation import Step
from orchestrator.signals.goal import goal_of
from orchestrator.signals.worker_metrics import acceptance, cache_hit_shares, worker_names
from orchestrator.spec.engine_args import drafting_of
from orchestrator.spec.model import Spec
from orchestrator.usage.queries import Queries
from orchestrator.usage.record import Record

_USUAL_RECORDS = 10
Result = TypeVar("Result")
_PURGE_TIMEOUT = aiohttp.ClientTimeout(total=600)


class ControlService:
    def __init__(self, controller: Controller, session: aiohttp.ClientSession, feed: GatewayFeed | None = None) -> None:
        self._controller, self._session, self._feed = controller, session, feed

    async def GetStatus(self, request: messages.StatusRequest, _: Any) -> messages.Status:
        status, observed = status_of(self._controller), self._controller.observed
        for name, serving in observed.fleet.items() if observed and request.with_cache_hits else ():
            prefill_workers = [
                worker for role, workers in serving.workers.items() if role.prefills for worker in workers
            ]
            assert observed
            shares = await cache_hit_shares(self._session, observed.spec.models[name], prefill_workers)
            status.models[name].cache_hits.update(shares)
            if drafting_of(observed.spec.models[name]) and (accepted := await acceptance(self._session, serving)):
                status.models[name].acceptance_rate = accepted.share
        return status

    async def Pin(self, request: messages.PinRequest, context: Any) -> messages.Status:
        def change(overrides: Overrides, observed: ObservedState) -> Overrides:
            model, goal = choose_model(observed.spec, request.model), goal_of(observed.spec)
            pools = dict(zip(_roles(request.pools), request.pools.values(), strict=True))
            if len(pools) < (2 if request.is_ratio else 1):
                raise InputError("Name a pool and its size, or a ratio")
            if request.HasField("for_s") and not 0 < request.for_s < math.inf:
                raise InputError("A pin must last longer than 0 s")
            until_s = self._controller.clock.time() + request.for_s if request.for_s else None
            if request.is_ratio:
                return overrides.with_pin(Pin(model, pools, True, until_s), goal)
            overrides = overrides.without(Pin(model, pools).pool_keys())
            for role, size in pools.items():
                overrides = overrides.with_pin(Pin(model, {role: size}, False, until_s), goal)
            return overrides

        sizes = ", ".join(f"{role} {size}" for role, size in sorted(request.pools.items(), reverse=True))
        return await self._command(change, f"Pinned {'the ratio of ' if request.is_ratio else ''}{sizes}", context)

    async def Unpin(self, request: messages.UnpinRequest, context: Any) -> messages.Status:
        def change(overrides: Overrides, observed: ObservedState) -> Overrides:
            models = [choose_model(observed.spec, request.model)] if request.model else observed.spec.models
            roles = _roles(request.roles) or list(Role)
            return overrides.without(
                {key for key, _ in observed.spec.pools() if key.model in models and key.role in roles}
            )

        return await self._command(change, f"Unpinned {', '.join(request.roles) or 'all pools'}", context)

    async def Pause(self, _: messages.PauseRequest, context: Any) -> messages.Status:
        return await self._command(lambda overrides, _: replace(overrides, is_paused=True), "Paused", context)

    async def Resume(self, _: messages.ResumeRequest, context: Any) -> messages.Status:
        return await self._command(lambda overrides, _: replace(overrides, is_paused=False), "Resumed", context)

    async def Rollout(self, request: messages.RolloutRequest, context: Any) -> messages.Status:
        def change(overrides: Overrides, observed: ObservedState) -> Overrides:
            if request.abort:
                return replace(overrides, rollouts=abort(overrides.rollouts, request.variant))
            plan = tuple(request.steps), request.hold_s, self._controller.clock.time()
            rollouts = start(overrides.rollouts, observed.spec, request.variant, *plan)
            return replace(overrides, rollouts=rollouts)

        return await self._command(
            change, f"The rollout of {request.variant} {'is aborted' if request.abort else 'begins'}", context
        )

    async def Purge(self, request: messages.PurgeRequest, context: Any) -> messages.Purged:
        fleet = self._controller.observed.fleet if self._controller.observed else {}
        chosen = [serving for name, serving in fleet.items() if request.model in ("", name)]
        workers = [
            worker for serving in chosen for pool in serving.workers.values() for worker in pool if worker.cache_url
        ]
        if not workers:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "No running worker of that model has a cache")

        async def purge(worker: Worker) -> int:
            async with self._session.post(
                f"{worker.cache_url}/purge", timeout=_PURGE_TIMEOUT, raise_for_status=True
            ) as answer:
                return int(await answer.text())

        counts = await asyncio.gather(*map(purge, workers), return_exceptions=True)
        if failed := [worker.name for worker, count in zip(workers, counts, strict=True) if not isinstance(count, int)]:
            await context.abort(grpc.StatusCode.ABORTED, f"{', '.join(failed)} did not purge; the others did")
        return messages.Purged(workers=len(workers), files=sum(count for count in counts if isinstance(count, int)))

    async def Verify(self, request: messages.VerifyRequest, context: Any) -> messages.Verified:
        observed = self._controller.observed or await context.abort(grpc.StatusCode.ABORTED, "It is still starting")
        if not (names := [name for name in observed.fleet if request.model in ("", name)]):
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"--model: name one of {', '.join(observed.fleet)}")

        assert self._feed
        at_the_door = await through_the_gateways(self._controller, self._feed, self._session, names)
        observed = self._controller.observed or observed  # in which an idle model has woken

        async def checks_of(name: str) -> list[messages.Check]:
            model, serving = observed.spec.models[name], observed.fleet[name]
            seen = await gather_evidence(self._session, model, serving) if serving.frontends else None
            found = [*findings(seen), ("gateway", at_the_door[name])]
            return [messages.Check(model=name, name=check, **finding._asdict()) for check, finding in found]

        return messages.Verified(
            checks=[check for checks in await asyncio.gather(*map(checks_of, names)) for check in checks]
        )

    async def GetUsage(self, request: messages.UsageRequest, context: Any) -> messages.Usage:
        if request.HasField("since_s") and not request.since_s > 0:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "--since must be more than 0 s")
        await self._controller.usage_collector.flush()  # for the latest GPU time
        now_s = self._controller.clock.time()
        usage = await self._read(lambda queries: usage_message(queries, request, now_s), context)
        usage.problems.extend(self._store_problems())
        return usage

    async def GetRequests(self, request: messages.RequestsRequest, context: Any) -> messages.Requests:
        limit, now_s = min(request.limit or _USUAL_RECORDS, PAGE_RECORDS), self._controller.clock.time()

        def find(queries: Queries) -> tuple[list[Record], float | None]:
            if request.id:
                return queries.with_id(request.id, limit), queries.oldest_record_s()
            span = span_asked_for(request, now_s)
            return queries.slowest(span, limit, request.client, request.model), queries.oldest_record_s()

        (found, oldest_s), observed = await self._read(find, context), self._controller.observed
        variants = {record.variant for record in found}
        fleet = [serving for name, serving in observed.fleet.items() if name in variants] if observed else []
        workers = (worker for serving in fleet for pool in serving.workers.values() for worker in pool)
        names = await worker_names(self._session, workers)
        return messages.Requests(requests=[record_message(record, names) for record in found], oldest_s=oldest_s)

    async def GetRecords(self, request: messages.RecordsRequest, context: Any) -> messages.Records:
        _, variants = await self._with_variants(request.model, context)

        def next_page(queries: Queries) -> messages.Records:
            span = span_of(request.start_s, request.end_s)
            page = queries.in_order_of_arrival(span, variants, request.cursor, PAGE_RECORDS)
            records = [record_message(record, {}, with_hashes=request.with_hashes) for record in page.records]
            return messages.Records(requests=records, cursor=page.cursor, has_more=page.has_more)

        return await self._read(next_page, context)

    async def GetHistory(self, request: messages.HistoryRequest, context: Any) -> messages.History:
        name, variants = await self._with_variants(request.model, context)
        await self._controller.usage_collector.flush()  # for the latest events
        now_s = self._controller.clock.time()
        history = await self._read(
            lambda it: history_message(it, span_of(request.start_s, request.end_s), name, variants, now_s), context
        )
        history.problems.extend(self._store_problems())
        return history

    async def GetTraffic(self, request: messages.TrafficRequest, context: Any) -> messages.Traffic:
        _, variants = await self._with_variants(request.model, context)
        page, has_gap = await self._read(lambda it: it.in_order_of_storing(request.cursor, PAGE_RECORDS), context)
        return messages.Traffic(
            requests=[record_message(record, {}) for record in page.records if record.variant in variants],
            cursor=page.cursor,
            has_more=page.has_more,
            has_gap=has_gap,
            time_s=self._controller.clock.time(),
        )

    async def GetTimings(self, request: messages.TimingsRequest, context: Any) -> messages.Timings:
        observed = self._controller.observed or await context.abort(grpc.StatusCode.ABORTED, "It is still starting")
        name = await _chosen(observed.spec, request.model, context)
        sample, pools = self._controller.steps[name], self._controller.observation.models[name].pools
        accepted = await acceptance(self._session, observed.fleet[name])
        return messages.Timings(
            accept_rates=accepted.rates if accepted else (),
            reading=map(_step_message, sample.prefill),
            decoding=map(_step_message, sample.decoding),
            reading_kv_tokens=next(pool.kv_capacity_tokens for role, pool in pools.items() if role.prefills),
            decoding_kv_tokens=next(pool.kv_capacity_tokens for role, pool in pools.items() if role.decodes),
            startup_s=self._controller.startup_s(name),
        )

    async def _command(
        self, change: Callable[[Overrides, ObservedState], Overrides], news: str, context: Any
    ) -> messages.Status:
        try:
            await self._controller.override(change, news)
        except TrimtabError as error:
            await _refuse(error, context)
        return status_of(self._controller)

    async def _read(self, query: Callable[[Queries], Result], context: Any) -> Result:
        try:
            return await self._controller.usage_collector.read(query)
        except TrimtabError as error:
            await _refuse(error, context)
            raise

    async def _with_variants(self, model: str, context: Any) -> tuple[str, set[str]]:
        observed = self._controller.observed or await context.abort(grpc.StatusCode.ABORTED, "It is still starting")
        name = await _chosen(observed.spec, model, context)
        return name, {name, *observed.spec.shares().get(name, ())}

    def _store_problems(self) -> list[str]:
        return list(filter(None, self._controller.usage_collector.problems.values()))


async def _refuse(error: TrimtabError, context: Any) -> None:
    code = grpc.StatusCode.INVALID_ARGUMENT if isinstance(error, InputError) else grpc.StatusCode.ABORTED
    await context.abort(code, str(error))


def choose_model(spec: Spec, name: str) -> str:
    if name in spec.models or (not name and len(spec.models) == 1):
        return name or next(iter(spec.models))
    raise InputError(f"--model: name one of {', '.join(spec.models)}")


async def _chosen(spec: Spec, name: str, context: Any) -> str:
    """A model with variants is one model to its clients."""
    try:
        return choose_model(spec, name or (next(iter(names)) if len(names := spec.shares()) == 1 else ""))
    except InputError as error:
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        raise


def _step_message(step: Step) -> messages.Step:
    sizes = {
        "prefill_tokens": step.prefill_tokens,
        "decode_requests": step.decode_requests,
        "kv_tokens": step.kv_tokens,
    }
    return messages.Step(duration_s=step.duration_s, **sizes)


def _roles(names: Iterable[str]) -> list[Role]:
    try:
        return [Role(name.lower()) for name in names]
    except ValueError:
        raise InputError(f"A pool is one of {', '.join(Role)}") from None
