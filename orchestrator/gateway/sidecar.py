"""The process beside each Envoy: `python -m orchestrator.gateway.sidecar SOCKETS CONTROLLER`.

It does two things that Envoy cannot. It keeps each entry of the access log until the database has it, and it answers
Envoy's question of whether a request may go on. It never sees a request's text. While it is down, requests go on, and
Envoy keeps their entries.
"""

import argparse
import asyncio
import logging
import resource
import signal
import sys
import time
from contextlib import suppress

import msgpack
import msgspec
from aiohttp import web

from orchestrator.gateway.limits import Limiter, Limits, Question, Verdict
from orchestrator.shared.outbox import GATEWAY, INTERVAL_S, Outbox
from orchestrator.usage.record import as_seen_by_the_gateway
from orchestrator.usage.reports import logged_report
from router.gateway import SidecarSockets

_ASK_AGAIN = 202
_LONG_POLL_S = 5
_ADVANCE_EVERY_S = 0.05
_FLUSH_S = 8
_MAX_MESSAGE_BYTES = 128 * 2**20


class Sidecar:
    def __init__(self, outbox: Outbox) -> None:
        self._outbox, self._limiter = outbox, Limiter(self._wake)
        self._sleepers: dict[str, asyncio.Future[Verdict]] = {}  # by ticket
        self._has_heard = False  # from a controller, of the budgets' debts
        self._delivering = asyncio.Lock()

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/ask", self._ask),
            web.post("/wait", self._ask),
            web.get("/health", self._health),
            web.get("/loss", self._loss),
        ]

    async def read_log(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Envoy writes it in Fluentd's Forward protocol."""
        # A client's headers need not be UTF-8.
        unpacker = msgpack.Unpacker(max_buffer_size=_MAX_MESSAGE_BYTES, unicode_errors="replace")
        try:
            with suppress(ConnectionError):
                while data := await reader.read(2**16):
                    unpacker.feed(data)
                    for _, entries, *_ in unpacker:
                        for _, entry in entries:
                            self._take(entry)
                    self._limiter.advance(time.time())
        finally:
            writer.close()
            self._limiter.end_all(time.time())

    async def deliver(self) -> None:
        while True:
            async with self._delivering:
                receipt = await asyncio.to_thread(self._outbox.deliver, self._limiter.report(time.time()))
            if receipt:
                self._limiter.hear(msgspec.convert(receipt.limits, Limits), receipt.seen, time.time())
                self._has_heard = True
            await asyncio.sleep(0 if self._outbox.has_backlog else INTERVAL_S)

    async def keep_time(self) -> None:
        while True:
            await asyncio.sleep(_ADVANCE_EVERY_S)
            self._limiter.advance(time.time())

    async def flush(self) -> str:
        """Delivers the last reports, and no others after them. Returns what is lost, if anything is."""
        await self._delivering.acquire()
        await asyncio.to_thread(self._outbox.flush, _FLUSH_S)
        return self._describe_loss()

    def _take(self, entry: dict[str, object]) -> None:
        try:
            report = logged_report(entry)
            record = as_seen_by_the_gateway(report)
        except msgspec.MsgspecError as error:
            logging.warning("An entry of the access log cannot be read: %s", error)
            self._outbox.add(b"")  # which the controller cannot read either, and so notes as a gap
            return
        record.client = report.client or ""
        self._limiter.end(report.meter.ticket, record, self._outbox.add(msgspec.msgpack.encode(report)), time.time())

    async def _ask(self, request: web.Request) -> web.Response:
        """The first answer comes at once, so that Envoy can tell a long wait from a sidecar that hangs."""
        question = msgspec.json.decode(await request.read(), type=Question)
        verdict = self._limiter.ask(question, time.time())
        if not verdict and request.path == "/wait":
            decision = self._sleepers.setdefault(question.ticket, asyncio.get_running_loop().create_future())
            await asyncio.wait([decision], timeout=_LONG_POLL_S)
            verdict = decision.result() if decision.done() else None
        if not verdict:
            return web.Response(status=_ASK_AGAIN)
        return web.Response(status=verdict.status, text=verdict.cause, headers={"retry-after": str(verdict.retry_s)})

    def _wake(self, ticket: str, verdict: Verdict) -> None:
        if decision := self._sleepers.pop(ticket, None):
            decision.set_result(verdict)

    async def _loss(self, _: web.Request) -> web.Response:
        """For `up`, which could not read it from a log on a full disk. Waits for a backlog to be stored."""
        deadline_s = time.monotonic() + _FLUSH_S
        while len(self._outbox) and (time.monotonic() < deadline_s or not self._outbox.problem):
            await asyncio.sleep(_ADVANCE_EVERY_S)
        return web.Response(text=self._describe_loss())

    def _describe_loss(self) -> str:
        count = len(self._outbox)
        return f"The usage of {count:,} requests is lost. {self._outbox.problem}" if count else ""

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response(status=200 if self._has_heard else 503)


async def _runner_of(routes: list[web.RouteDef]) -> web.AppRunner:
    application = web.Application()
    application.add_routes(routes)
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=0.1)
    await runner.setup()
    return runner


async def _live(_: web.Request) -> web.Response:
    return web.Response()


async def main(options: argparse.Namespace) -> None:
    sidecar, ending = Sidecar(Outbox(options.controller, GATEWAY, options.identity)), asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, ending.set)
    runner = await _runner_of(sidecar.routes())
    await web.UnixSite(runner, _bindable(options.sockets.questions), backlog=4096).start()
    await asyncio.start_unix_server(sidecar.read_log, _bindable(options.sockets.log))
    if options.live_port:
        await web.TCPSite(await _runner_of([web.get("/live", _live)]), port=options.live_port).start()
    async with asyncio.TaskGroup() as tasks:
        chores = [tasks.create_task(sidecar.deliver()), tasks.create_task(sidecar.keep_time())]
        await ending.wait()
        loss = await sidecar.flush()
        for chore in chores:
            chore.cancel()
    await runner.cleanup()
    if loss:
        sys.exit(loss)


def _bindable(path: str) -> str:
    """Envoy writes the name of an abstract socket with an @."""
    return "\0" + path[1:] if path.startswith("@") else path


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # each waiting request has a connection
    parser = argparse.ArgumentParser()
    parser.add_argument("sockets", type=SidecarSockets.beginning_with, help="how the names of its sockets begin")
    parser.add_argument("controller", help="HOST:PORT, or a socket's path")
    parser.add_argument("--identity", nargs=3, default=(), help="an authority, a certificate and a key")
    parser.add_argument("--live-port", type=int, help="for a liveness probe")
    asyncio.run(main(parser.parse_args()))
