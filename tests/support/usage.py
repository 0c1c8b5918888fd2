"""The real usage collector, outboxes and database in virtual time, fed in the forms that Envoy and Dynamo use."""

import asyncio
import json
import uuid
from collections import defaultdict

import msgspec

from orchestrator.backends.base import ObservedState
from orchestrator.control.api import control_pb2
from orchestrator.control.api.usage import usage_message
from orchestrator.control.usage_collector import UsageCollector
from orchestrator.pools import Role, Serving, WorkerCounts
from orchestrator.shared.outbox import FRONTEND, GATEWAY, Outbox
from orchestrator.spec.model import Spec
from orchestrator.usage.queries import Span
from orchestrator.usage.reports import logged_report
from orchestrator.usage.store import UsageStore
from orchestrator.usage.totals import Totals
from tests.support.control_plane import EPOCH_S, InMemoryBackend, model

POOLS = {Role.PREFILL: WorkerCounts(ready=1), Role.DECODE: WorkerCounts(ready=2)}


def gateway_entry(time_s, key, client="web", prompt=100, output=10, meter=None, **fields):
    usage = json.dumps({"prompt_tokens": prompt, "completion_tokens": output})
    entry = {"id": key, "key": key, "client": client, "body_model": "m", "cluster": "m", "status": 200, "flags": "-"}
    entry |= {"began_ms": str(time_s * 1000), "sent_ms": 0, "total_ms": 500, "path": "/v1/completions"}
    entry["meter"] = {"usage": usage, "has_finished": True} if meter is None else meter
    return msgspec.msgpack.encode(logged_report(entry | fields))


def frontend_line(time_s, key, hashes=(), **fields):
    request = {"request_id": key, "request_received_ms": time_s * 1000, "input_tokens": 99, "output_tokens": 5}
    request |= {"ttft_ms": 100, "total_time_ms": 200, "replay": {"input_sequence_hashes": hashes}}
    return json.dumps({"event": {"request": request | fields}}).encode()


class Desk:
    """Each model has one prefill and two decode GPUs, at 3 an hour."""

    def __init__(self, database, name="test", top=None, documents=None, now_s=EPOCH_S, **gateway):
        top = {"models": {"m": model()}, "gateway": {"keysFile": "keys", **gateway}, "prices": {"H100": 3}} | (
            top or {}
        )
        self.spec, self.now_s, self._runner = Spec.model_validate(top), now_s, asyncio.Runner()
        self.database, self._name, self.backend = database, name, InMemoryBackend(self.spec)
        self.backend.documents = documents or {}
        self.gateways, self.frontends, self._stores = Outbox("", GATEWAY), Outbox("", FRONTEND), []
        self.restart()

    def close(self):
        for store in self._stores:
            store.close()
        self._runner.close()

    def restart(self):
        """As after a kill: nothing more is stored. Returns the collector that there was."""
        old = getattr(self, "keeper", None)
        self._stores.append(UsageStore(lambda: self.database, self._name))
        self.keeper = UsageCollector(self.backend, self._stores[-1], lambda: self.now_s)
        self.tick()
        return old

    def tick(self):
        fleet = {name: Serving([], [], POOLS, {}, [], []) for name in self.spec.models}
        self.keeper.tick(ObservedState(self.spec, fleet))
        self._runner.run(self.keeper.flush())

    def wait(self, seconds, step_s=5):
        while seconds > 0:
            self.now_s, seconds = self.now_s + min(step_s, seconds), seconds - step_s
            self.tick()
            self.deliver()

    def send(self, outbox, keeper=None, *, is_answered=True, **options):
        batch = outbox.next_batch(**options)
        receipt = self._runner.run((keeper or self.keeper).take(batch))
        if is_answered:
            outbox.acknowledge(batch, receipt)
        return receipt

    def deliver(self):
        for outbox in (self.gateways, self.frontends):
            self.send(outbox)
            while outbox.has_backlog:
                self.send(outbox)

    def gateway(self, key=None, client="web", **fields):
        self.gateways.add(gateway_entry(self.now_s, key := key or str(uuid.uuid4()), client, **fields))
        return key

    def frontend(self, key, hashes=(), **fields):
        self.frontends.add(frontend_line(self.now_s, key, hashes, **fields))

    def serve(self, client="web", hashes=(), **fields):
        self.frontend(key := self.gateway(None, client, **fields), hashes)
        self.deliver()
        return self.record(key)

    def read(self, query):
        return self._runner.run(self.keeper.read(query))

    def record(self, key):
        (record,) = self.read(lambda queries: queries.with_id(key, 10))
        return record

    def usage(self, start_s=0, end_s=float("inf")):
        """By client."""
        found = self.read(lambda queries: queries.usage(queries.exact(Span(start_s, end_s))))
        by_client = defaultdict(Totals)
        for account, totals in found.items():
            by_client[account.client].add(totals)
        return dict(by_client)

    def message(self, **fields):
        return self.read(lambda queries: usage_message(queries, control_pb2.UsageRequest(**fields), self.now_s))

    def debt(self, client="web"):
        return self.keeper.tenants.budgets.debt(client, self.now_s)

    @property
    def problems(self):
        return " ".join(filter(None, self.keeper.problems.values()))
