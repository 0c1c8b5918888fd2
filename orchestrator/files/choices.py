"""What a user can say of a trace. The command line imports this, so it imports nothing heavy."""

from enum import StrEnum


class TimeUnit(StrEnum):
    NANOSECONDS = "ns"
    MICROSECONDS = "us"
    MILLISECONDS = "ms"
    SECONDS = "s"
    MINUTES = "min"
    HOURS = "h"
    DAYS = "d"
