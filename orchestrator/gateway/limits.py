"""One gateway's decision on each request: whether its client is within its limits, and whether it must wait.

Envoy asks before it sends a request on, and its access log says when the request has ended. The controller adds what
the other gateways have charged and admitted. There is no I/O and no clock here.
"""

import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from msgspec import Struct

from orchestrator.gateway.decode_queue import DecodeQueue, Need, Room, Use
from orchestrator.spec.choices import Priority
from orchestrator.usage.record import TOKENS_PER_IMAGE, Record
from orchestrator.usage.totals import Debts

MAX_HOLD_S = 240  # Envoy gives a request 300 s to be sent on
# A client that has had its answer may ask again before Envoy has logged the end, or before another gateway has told.
_GRACE_S, _GRACE_AMONG_SEVERAL_S = 0.3, 1.5
_STALE_S = 10  # after which the controller's word of the other gateways no longer counts
_LONGEST_REQUEST_S = 6 * 3600
_MAX_HELD, _MAX_REMEMBERED = 10_000, 100_000


class Budgets:
    def __init__(self, budget_of: Callable[[str], int | None], debts: Debts | None = None) -> None:
        """`budget_of` gives a client's tokens a minute."""
        self._budget_of, self._debts = budget_of, dict(debts or {})

    def charge(self, client: str, tokens: float, now_s: float) -> None:
        """A negative charge is a refund."""
        if tokens and self._budget_of(client):
            self._debts[client] = max(self.debt(client, now_s) + tokens, 0), now_s

    def take_over(self, debts: Debts, now_s: float) -> None:
        """Adds those of an earlier controller."""
        earlier = Budgets(self._budget_of, debts)
        for client in debts:
            self.charge(client, earlier.debt(client, now_s), now_s)

    def debt(self, client: str, now_s: float) -> float:
        tokens, then_s = self._debts.get(client, (0, now_s))
        budget = self._budget_of(client)
        return max(tokens - budget * max(now_s - then_s, 0) / 60, 0) if budget else 0

    def debts(self, now_s: float) -> Debts:
        self._debts = {client: debt for client, debt in self._debts.items() if self.debt(client, now_s)}
        return dict(self._debts)


class Question(Struct):
    """As `admission.lua` asks it."""

    ticket: str
    client: str
    model: str  # whose decode pool would answer
    prompt_tokens: int = 0  # an estimate, of its text alone
    images: int = 0
    max_tokens: int = 0
    answers: int = 1
    is_batch: bool = False
    priority: Priority = Priority.NORMAL
    tokens_per_minute: int | None = None
    max_concurrent: int | None = None
    has_rivals: bool = False  # other clients have keys too


class Verdict(NamedTuple):
    status: int
    cause: str = ""
    retry_s: int = 1


ADMITTED = Verdict(200)


_TOO_MANY_OPEN = Verdict(429, "too many requests open at once")


_NO_ROOM = Verdict(503, "The model has no room for this request just now.")


class Load(Struct):
    """What a gateway tells the controller."""

    open_requests: dict[str, int] = {}  # of the clients that have a limit on them
    decode: dict[str, Use] = {}  # by model


class Limits(Struct):
    """What the controller tells a gateway."""

    debts: Debts = {}
    gateways: int = 1
    open_elsewhere: dict[str, int] = {}
    rooms: dict[str, Room] = {}


@dataclass
class _Request:
    question: Question
    asked_s: float
    need: Need
    is_open: bool = False  # it has passed its client's limits
    verdict: Verdict | None = None


class Limiter:
    def __init__(self, decided: Callable[[str, Verdict], None]) -> None:
        """`decided` is called with the ticket of each request, once."""
        self._decided, self._limits, self._heard_s = decided, Limits(), -math.inf
        self._requests: dict[str, _Request] = {}  # by ticket, oldest first
        self._undecided: dict[Need, _Request] = {}
        self._in_grace: dict[str, _Request] = {}
        self._ended = OrderedDict[str, None]()  # since Envoy's log can overtake its question
        self._queues = defaultdict[str, DecodeQueue](DecodeQueue)
        self._open, self._unreported = Counter[str](), Counter[str]()
        self._tokens_per_minute: dict[str, int | None] = {}
        self._spent = Budgets(self._tokens_per_minute.get)
        self._reserved = Budgets(self._tokens_per_minute.get)  # the prompts of open requests
        self._unseen_charges = deque[tuple[int, str, int, float]](maxlen=_MAX_REMEMBERED)

    def ask(self, question: Question, now_s: float) -> Verdict | None:
        """None while it must wait. Asking again changes nothing."""
        if question.ticket in self._ended:
            return _NO_ROOM
        if question.ticket not in self._requests:
            if len(self._undecided) >= _MAX_HELD and question.priority is not Priority.HIGH:
                return _NO_ROOM
            self._tokens_per_minute[question.client] = question.tokens_per_minute
            priority = Priority.LOW if question.is_batch else question.priority
            sizes = question.prompt_tokens + question.images * TOKENS_PER_IMAGE, question.max_tokens, question.answers
            request = _Request(question, now_s, Need(question.client, priority, *sizes, question.is_batch))
            self._requests[question.ticket] = self._undecided[request.need] = request
            self._apply_limits(request, now_s)
            self._admit(self._queues[question.model], now_s)
        return self._requests[question.ticket].verdict

    def end(self, ticket: str, record: Record, report_number: int, now_s: float) -> None:
        if request := self._requests.get(ticket):
            self._close(request, record, now_s)
            del self._requests[ticket]
        elif ticket:
            self._ended[ticket] = None
            if len(self._ended) > _MAX_REMEMBERED:
                self._ended.popitem(last=False)
        if self._tokens_per_minute.get(record.client) and record.tokens:
            self._spent.charge(record.client, record.tokens, now_s)
            self._unseen_charges.append((report_number, record.client, record.tokens, now_s))

    def end_all(self, now_s: float, asked_before_s: float = math.inf) -> None:
        """For requests whose ends will never be logged, as when Envoy has died."""
        while self._requests and (oldest := next(iter(self._requests.values()))).asked_s < asked_before_s:
            self._close(self._requests.pop(oldest.question.ticket), None, now_s)

    def advance(self, now_s: float) -> None:
        """After requests have ended, and as time passes."""
        if now_s - self._heard_s > _STALE_S and self._limits.gateways > 1:
            self._go_on_alone()
        self.end_all(now_s, now_s - _LONGEST_REQUEST_S)
        for request in list(self._in_grace.values()):
            self._apply_limits(request, now_s)
        while self._undecided and now_s - (oldest := next(iter(self._undecided.values()))).asked_s > MAX_HOLD_S:
            self._refuse(oldest, _NO_ROOM, now_s)
        for queue in self._queues.values():
            self._admit(queue, now_s)

    def report(self, now_s: float) -> Load:
        self._unreported.clear()
        return Load(dict(+self._open), {model: queue.report(now_s) for model, queue in self._queues.items()})

    def hear(self, limits: Limits, reports_seen: int, now_s: float) -> None:
        """The controller's debts include our reports below that number, and the later ones are added to them."""
        self._limits, self._heard_s = limits, now_s
        while self._unseen_charges and self._unseen_charges[0][0] < reports_seen:
            self._unseen_charges.popleft()
        self._spent = Budgets(self._tokens_per_minute.get, limits.debts)
        for _, client, tokens, charged_s in self._unseen_charges:
            self._spent.charge(client, tokens, charged_s)
        for model in {*self._queues, *limits.rooms}:
            self._queues[model].room, self._queues[model].gateways = limits.rooms.get(model), limits.gateways

    def _go_on_alone(self) -> None:
        """Each gateway then has its even share of decode, and a client's whole limit on open requests."""
        for queue in self._queues.values():
            if room := queue.room:
                others = 1 - 1 / self._limits.gateways
                room.kv_tokens_elsewhere, room.answers_elsewhere = others * room.kv_tokens, others * room.answers
        self._limits = Limits()

    def _apply_limits(self, request: _Request, now_s: float) -> None:
        question, client = request.question, request.question.client
        if refusal := self._over_budget(question, 0, now_s):
            return self._refuse(request, refusal, now_s)
        refusal = self._over_budget(question, self._reserved.debt(client, now_s), now_s) or self._too_many(question)
        if refusal and now_s - request.asked_s > (_GRACE_S if self._limits.gateways == 1 else _GRACE_AMONG_SEVERAL_S):
            return self._refuse(request, refusal, now_s)
        if refusal:
            self._in_grace[question.ticket] = request
            return None
        self._in_grace.pop(question.ticket, None)
        request.is_open = True
        self._reserved.charge(client, request.need.prompt_tokens, now_s)
        if question.max_concurrent:
            self._open[client] += 1
            self._unreported[client] += 1
        if not question.has_rivals:
            self._decide(request, ADMITTED)
        elif not self._queues[question.model].add(request.need):
            self._refuse(request, _NO_ROOM, now_s)
        return None

    def _over_budget(self, question: Question, reserved: float, now_s: float) -> Verdict | None:
        budget, debt = question.tokens_per_minute, self._spent.debt(question.client, now_s) + reserved
        if budget and debt > budget:
            return Verdict(429, "used up its tokens for the minute", math.ceil(60 * (debt / budget - 1)))
        return None

    def _too_many(self, question: Question) -> Verdict | None:
        client, others = question.client, self._limits.gateways - 1
        # Each of the other gateways may have admitted as many as this one since they last reported.
        count = self._open[client] + self._limits.open_elsewhere.get(client, 0) + others * self._unreported[client]
        return _TOO_MANY_OPEN if question.max_concurrent and count >= question.max_concurrent else None

    def _admit(self, queue: DecodeQueue, now_s: float) -> None:
        for need in queue.admit(now_s):
            self._decide(self._undecided[need], ADMITTED)

    def _refuse(self, request: _Request, verdict: Verdict, now_s: float) -> None:
        self._decide(request, verdict)
        self._close(request, None, now_s)

    def _decide(self, request: _Request, verdict: Verdict) -> None:
        request.verdict = verdict
        del self._undecided[request.need]
        self._decided(request.question.ticket, verdict)

    def _close(self, request: _Request, record: Record | None, now_s: float) -> None:
        question = request.question
        self._in_grace.pop(question.ticket, None)
        if not request.verdict:  # its client left while it waited
            self._decide(request, _NO_ROOM)
        if request.is_open:
            request.is_open = False
            self._open[question.client] -= bool(question.max_concurrent)
            self._reserved.charge(question.client, -request.need.prompt_tokens, now_s)
            self._queues[question.model].remove(request.need, record)
