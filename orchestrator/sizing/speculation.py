"""What speculative decoding gains in a replay: the tokens that a step writes, from how often drafts are accepted."""

import itertools
import operator
from collections.abc import Sequence

from orchestrator.spec.engine_args import drafting_of
from orchestrator.spec.model import MAX_DRAFT_TOKENS, Model

# Assumptions, not measurements. An n-gram draft exists only where a text repeats itself, so its first token is rare.
_NGRAM_RATES, _MODEL_RATES = (0.2, 0.5, 0.5, 0.5, 0.5), (0.7, 0.6, 0.5, 0.4, 0.4)


def accept_rates(model: Model) -> list[float]:
    """Of each drafted token, if all before it were accepted. Empty without speculation."""
    if not (drafting := drafting_of(model)):
        return []
    return (model.simulated.accept_rates or assumed_rates(drafting.method))[: min(drafting.tokens, MAX_DRAFT_TOKENS)]


def assumed_rates(method: str) -> list[float]:
    return list(_NGRAM_RATES if "ngram" in method else _MODEL_RATES)


def tokens_per_step(rates: Sequence[float]) -> float:
    return 1 + sum(itertools.accumulate(rates, operator.mul))
