"""The floors that the user has set for times of day."""

from collections.abc import Sequence
from datetime import datetime
from functools import lru_cache
from zoneinfo import ZoneInfo

from croniter import croniter

from orchestrator.pools import Role
from orchestrator.scaling.goal import Schedule


def scheduled_floor(schedules: Sequence[Schedule], role: Role, now_s: float, lead_s: float) -> int:
    """A floor begins `lead_s` before its time, so that its workers are ready by then."""
    due = (s for s in schedules if _next_s(s.cron, s.time_zone, int((now_s - s.duration_s) // 60)) <= now_s + lead_s)
    return max((schedule.floors.get(role, 0) for schedule in due), default=0)


@lru_cache(maxsize=4096)
def _next_s(cron: str, time_zone: str, after_minute: int) -> float:
    return croniter(cron, datetime.fromtimestamp(60 * after_minute, ZoneInfo(time_zone))).get_next(float)
