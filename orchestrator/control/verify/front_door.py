"""Asks for each model through every gateway, as a client would, with a key that is made for the occasion."""

import asyncio
import time
from collections.abc import Sequence

import aiohttp

from orchestrator.control.loop import Controller
from orchestrator.control.verify.checks import Finding, Verdict
from orchestrator.control.verify.evidence import ask, question
from orchestrator.control.watches import gateways_seen
from orchestrator.gateway.feed import GatewayFeed
from orchestrator.gateway.health import fault_of

_CATCH_UP_S, _POLL_S = 20, 0.2
_PROMPT_TOKENS = 16
_REMEDY = "Clients are not served, or soon will not be. Look at `status`, and at the gateway's log."


async def through_the_gateways(
    controller: Controller, feed: GatewayFeed, session: aiohttp.ClientSession, names: Sequence[str]
) -> dict[str, Finding]:
    with feed.own_key() as key:
        await controller.reconcile()
        observed = controller.observed
        assert observed
        deadline_s = time.monotonic() + _CATCH_UP_S
        while True:
            seen = await gateways_seen(observed, feed, session)
            faults = [f"the gateway {name} {fault}" for name, one in seen.items() if (fault := fault_of(one))]
            if not faults or time.monotonic() > deadline_s:
                break
            await asyncio.sleep(_POLL_S)
        faults += [] if seen else ["no gateway is ready"]
        if observed.spec.gateway.has_keys and not feed.keyring.keys:
            faults.append("no client has a key")

        async def finding(name: str) -> Finding:
            body = question(observed.spec.models[name], observed.spec.public_name(name), _PROMPT_TOKENS)
            urls = () if faults else observed.gateways.values()
            answers = await asyncio.gather(*(ask(session, url, body, {"x-api-key": key}) for url in urls))
            if errors := faults or [answer.error for answer in answers if answer.error]:
                return Finding(Verdict.FAIL, errors[0], _REMEDY)
            return Finding(Verdict.PASS, f"answered through {len(answers)} of {len(seen)}, each with the newest keys")

        return dict(zip(names, await asyncio.gather(*map(finding, names)), strict=True))
