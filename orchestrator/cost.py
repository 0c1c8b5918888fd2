"""What a run costs, in the currency of the prices."""

from dataclasses import dataclass

HOURS_PER_MONTH = 730


@dataclass(frozen=True)
class Cost:
    total: float
    per_hour: float
    per_month: float  # if the same load came again and again
    per_million_tokens: float | None  # prompts and answers, of the requests that were answered
    per_million_output_tokens: float | None

    @classmethod
    def of(cls, total: float, hours: float, input_tokens: int, output_tokens: int) -> "Cost":
        def per_million(tokens: int) -> float | None:
            return total / tokens * 1e6 if tokens else None

        per_hour = total / hours if hours else 0
        both = per_million(input_tokens + output_tokens)
        return cls(total, per_hour, per_hour * HOURS_PER_MONTH, both, per_million(output_tokens))
