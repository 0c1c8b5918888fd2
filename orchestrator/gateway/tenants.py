"""What the leading controller knows of clients from moment to moment, and tells the gateways. It needs no database."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from heapq import nlargest
from statistics import fmean

from orchestrator.gateway.decode_queue import Room
from orchestrator.gateway.health import RecentFailures
from orchestrator.gateway.limits import Budgets, Limits, Load
from orchestrator.pools import Role
from orchestrator.scaling.observation import ModelObservation, Observation, Outcomes
from orchestrator.spec.choices import Priority
from orchestrator.spec.gateway import Gateway
from orchestrator.spec.model import Spec
from orchestrator.usage.record import CLIENT_LEFT, Record
from orchestrator.usage.reports import GatewayReport
from router.queue import OWN_LANES, class_of

_TAKES_OVER = 2  # times a holder's tokens; with less, lanes would change hands by chance
_GONE_AFTER_S = 5  # a gateway reports four times a second
_NEWS_FOR_S = 120  # a request that is reported later than this says nothing of the present
_UNLIMITED = 10**9


class Lanes:
    def __init__(self) -> None:
        self._holders: dict[Priority, dict[str, int]] = {priority: {} for priority in Priority}

    def classes(self, clients: Collection[str], gateway: Gateway, tokens: Mapping[str, int]) -> dict[str, str]:
        classes: dict[str, str] = {}
        for priority, old in self._holders.items():
            members = [client for client in clients if gateway.priority(client) is priority]
            weights = {c: (tokens.get(c, 0) * (_TAKES_OVER if c in old else 1), c in old) for c in members}
            mean = fmean([tokens[client] for client in members if tokens.get(client)] or [0])
            # The light ones are better off in the shared lane. One that has been silent may turn out to be either.
            suspects = [client for client in members if not 0 < weights[client][0] < mean]
            heaviest = nlargest(OWN_LANES, suspects, key=weights.__getitem__)
            free = iter(set(range(1, 1 + OWN_LANES)) - {old.get(client) for client in heaviest})
            lanes = self._holders[priority] = {client: old.get(client) or next(free) for client in heaviest}
            classes |= {client: class_of(priority, lanes.get(client, 0)) for client in members}
        return classes


class Tenants:
    def __init__(self) -> None:
        self.spec: Spec | None = None
        self.budgets = Budgets(lambda client: self.spec.gateway.token_budget(client) if self.spec else None)
        self._outcomes: dict[str, Outcomes] = {}  # by variant, since the last observation
        self.lanes, self.failures = Lanes(), RecentFailures()
        self.abandoned: dict[str, list[str]] = {}  # by variant, the keys of requests that were left before any token
        self._tokens_by_minute: dict[int, Counter[str]] = {}
        self._loads: dict[str, tuple[float, Load]] = {}  # by gateway, with when it came
        self._rooms: dict[str, Room] = {}  # by public name

    def note(self, report: GatewayReport, record: Record, now_s: float) -> None:
        """Of a request that has ended."""
        if report.key and report.client_left and not report.meter.first_ms:
            self.abandoned.setdefault(report.variant, []).append(report.key)
        if record.variant:
            self.failures.add(record.variant, report, now_s)
        self.charge(record.client, record.tokens, now_s)
        if report.is_batch:  # its rows are meant to wait
            return
        if record.status == 200:
            self._add_outcomes(record, Outcomes(answered=1), now_s)
            self.judge(record, now_s)
        elif record.status >= 500 and not report.meter.is_overloaded:
            self._add_outcomes(record, Outcomes(failed=1, judged=1, missed=1), now_s)
        elif record.status >= 500 or self._gave_up_waiting(record, report):
            self._add_outcomes(record, Outcomes(judged=1, missed=1, late=1), now_s)

    def judge(self, record: Record, now_s: float) -> None:
        """Of an answered request. One that was not streamed has its timings only once a frontend has reported it."""
        if record.ttft_s is not None and self.spec and (model := self.spec.models.get(record.variant)):
            late, slow = record.ttft_s > model.targets.ttft, (record.itl_s or 0) > model.targets.itl
            verdict = Outcomes(judged=1, missed=late or slow, late=late, slow=slow, timed=1, total_ttft_s=record.ttft_s)
            self._add_outcomes(record, verdict, now_s)

    def with_outcomes(self, observation: Observation) -> Observation:
        """Adds how the requests fared that have ended since the last observation."""
        ended, self._outcomes = self._outcomes, {}
        models = {
            name: replace(seen, outcomes=(seen.outcomes or Outcomes()).plus(ended.get(name, Outcomes())))
            for name, seen in observation.models.items()
        }
        return replace(observation, models=models)

    def _gave_up_waiting(self, record: Record, report: GatewayReport) -> bool:
        model = self.spec.models.get(record.variant) if self.spec else None
        has_no_token = record.status == CLIENT_LEFT and report.meter.is_stream and record.ttft_s is None
        return bool(has_no_token and model and record.total_s > model.targets.ttft)

    def _add_outcomes(self, record: Record, outcomes: Outcomes, now_s: float) -> None:
        if now_s - record.end_s < _NEWS_FOR_S:
            self._outcomes[record.variant] = self._outcomes.get(record.variant, Outcomes()).plus(outcomes)

    def charge(self, client: str, tokens: int, now_s: float) -> None:
        self.budgets.charge(client, tokens, now_s)
        self._tokens_by_minute.setdefault(int(now_s // 60), Counter())[client] += tokens

    def recent_tokens(self, now_s: float) -> Counter[str]:
        """By client, in this minute and the last."""
        last = int(now_s // 60) - 1
        self._tokens_by_minute = {minute: tokens for minute, tokens in self._tokens_by_minute.items() if minute >= last}
        return sum(self._tokens_by_minute.values(), Counter[str]())

    def limits_for(self, gateway: str, load: Load, now_s: float) -> Limits:
        self._loads[gateway] = now_s, load
        others = [one for name, one in self._current_loads(now_s).items() if name != gateway]
        open_elsewhere = sum((Counter(other.open_requests) for other in others), Counter[str]())
        rooms = {}
        for model, room in self._rooms.items():
            uses = [other.decode[model] for other in others if model in other.decode]
            # A gateway at which requests wait is left its even share, or a busier one could take every place.
            claims = [(use, bool(use.waiting) / (len(others) + 1)) for use in uses]
            kv_tokens = sum(max(use.kv_tokens, share * room.kv_tokens) for use, share in claims)
            answers = sum(max(use.answers, share * room.answers) for use, share in claims)
            rooms[model] = Room(room.kv_tokens, room.answers, room.block_tokens, room.max_waiting, kv_tokens, answers)
        return Limits(self.budgets.debts(now_s), len(others) + 1, dict(open_elsewhere), rooms)

    def measure_rooms(self, observation: Observation, shares: dict[str, dict[str, float]]) -> None:
        """Variants share their public name's room, in which the one that fills first counts."""
        assert self.spec
        self._rooms = {}
        for name, variants in shares.items():
            rooms = [self._room_of(v, observation.models[v], share) for v, share in variants.items() if share]
            if all(rooms):
                self._rooms[name] = min(filter(None, rooms), key=lambda room: room.kv_tokens)

    def with_waiting(self, observation: Observation, shares: dict[str, dict[str, float]]) -> Observation:
        """Adds the requests that wait at the gateways to the backlog of the pool that they wait for."""
        models, loads = dict(observation.models), self._current_loads(observation.time_s).values()
        for name, variants in shares.items():
            uses = [load.decode[name] for load in loads if name in load.decode]
            for variant, share in variants.items():
                if waiting := round(share * sum(use.waiting for use in uses)):
                    models[variant] = _with_backlog(models[variant], waiting, share * sum(use.answers for use in uses))
        return replace(observation, models=models)

    def _current_loads(self, now_s: float) -> dict[str, Load]:
        self._loads = {name: heard for name, heard in self._loads.items() if now_s - heard[0] < _GONE_AFTER_S}
        return {name: load for name, (_, load) in self._loads.items()}

    def _room_of(self, variant: str, seen: ModelObservation, share: float) -> Room | None:
        assert self.spec
        model, pool = self.spec.models[variant], seen.pools[_decoding_role(seen)]
        if not (pool.workers.ready and pool.kv_capacity_tokens):
            return None
        ranks = pool.workers.ready * pool.ranks / share
        sizes = round(ranks * pool.kv_capacity_tokens), round(ranks * (pool.most_requests or _UNLIMITED))
        return Room(*sizes, model.engine.block_size, pool.workers.ready * model.router.max_waiting)


def _decoding_role(seen: ModelObservation) -> Role:
    return next(role for role in seen.pools if role.decodes)


def _with_backlog(seen: ModelObservation, waiting: int, admitted: float) -> ModelObservation:
    """If most of the admitted requests still queue for prefill, it is prefill that is short."""
    prefill = seen.pools.get(Role.PREFILL)
    role = Role.PREFILL if prefill and prefill.backlog > admitted / 2 else _decoding_role(seen)
    pool = replace(seen.pools[role], router_backlog=seen.pools[role].router_backlog + waiting)
    return replace(seen, pools={**seen.pools, role: pool})
