"""Steady traffic in the background, while a test does things to the deployment."""

import asyncio
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from orchestrator.traffic.driver import drive
from orchestrator.traffic.request import Request

_MAX_S = 900


@contextmanager
def load(url, rate, prompt_tokens=200, answer_tokens=20, model="m", **options):
    """Yields the outcomes so far. Leaving the block waits for the requests under way."""
    outcomes, enough = [], threading.Event()

    def requests():
        for index in itertools.takewhile(lambda _: not enough.is_set(), range(int(_MAX_S * rate))):
            yield Request(index / rate, prompt_tokens, answer_tokens)

    thread = threading.Thread(target=lambda: asyncio.run(drive(url, model, requests(), outcomes.append, **options)))
    thread.start()
    try:
        yield outcomes
    finally:
        enough.set()
        thread.join()


def errors(outcomes):
    assert outcomes
    return [(round(outcome.due_s), outcome.error) for outcome in outcomes if outcome.error]


@contextmanager
def repeatedly(action, pause_s):
    """Does it again and again, in the background."""
    enough = threading.Event()

    def repeat():
        while not enough.wait(pause_s):
            action()

    with ThreadPoolExecutor(1) as threads:
        repeating = threads.submit(repeat)
        try:
            yield
        finally:
            enough.set()
        repeating.result()
