"""All that the autoscaler remembers of a model, as plain data. Its times count from when it first saw the model."""

from typing import Literal

from msgspec import Struct

from orchestrator.pools import Role
from orchestrator.scaling.averages import Ewma
from orchestrator.scaling.decision import Forecast
from orchestrator.scaling.estimate import Estimates
from orchestrator.scaling.history import Series
from orchestrator.scaling.startup import Startup


class Plan(Struct, frozen=True):
    forecast: Forecast
    wanted: int
    is_capped: bool  # by the pool's max
    wishes: tuple[tuple[float, float], ...]  # the stabilization window: times, and sizes less the recurring load


class PoolState(Struct, frozen=True):
    found: int  # its size at first sight, or a pin's
    fine: Series
    coarse: Series
    startup: Startup = Startup()
    plan: Plan | None = None


class ModelState(Struct, frozen=True):
    pools: dict[Role, PoolState]
    time_s: float  # of the last observation
    age_s: float = 0
    idle_s: float | None = None  # since the last request; None if there was none, and a pool was found empty
    period_s: float | None = None  # of the recurring load, in whichever pool it shows
    estimates: Estimates = Estimates()
    error_budget: float = 0  # misses that are left, or below zero overspent
    missing: Ewma = Ewma()  # share of recent requests
    concurrency: float = 0  # the recent peak of requests in one pool
    format: Literal[1] = 1
