"""An entry of a model's `schedule`."""

from datetime import UTC, datetime
from typing import Annotated
from zoneinfo import available_timezones

from croniter import CroniterError, croniter
from pydantic import AfterValidator, Field

from orchestrator.pools import Role
from orchestrator.spec.section import Count, Section
from orchestrator.spec.units import PositiveSeconds

_MAX_DURATION_S = 31 * 86_400


def _cron(text: str) -> str:
    if len(text.split()) != 5 and not text.startswith("@"):
        raise ValueError('write five fields, like "0 9 * * 1-5": minute, hour, day, month and weekday')
    try:
        croniter(text, datetime.now(UTC), max_years_between_matches=8).get_next()
    except CroniterError as error:
        raise ValueError(f"this never comes, or is no cron line: {error}") from None
    return text


def _time_zone(name: str) -> str:
    if not (known := {zone.lower(): zone for zone in available_timezones()}.get(name.lower())):
        raise ValueError(f"{name!r:.60} is no time zone; write it like Europe/Berlin or UTC")
    return known


class Floor(Section):
    cron: Annotated[str, Field(max_length=200), AfterValidator(_cron)]
    """When the workers must be ready, like `0 9 * * 1-5`."""
    time_zone: Annotated[str, AfterValidator(_time_zone)] = "UTC"
    """Whose clocks `cron` reads, like `Europe/Berlin`."""
    duration: Annotated[PositiveSeconds, Field(le=_MAX_DURATION_S)] = Field(alias="for")
    """How long the floor lasts."""
    min: Annotated[dict[Role, Count], Field(min_length=1)]
    """Fewest workers, by pool."""
