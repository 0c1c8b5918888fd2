"""The rollouts of a deployment: how they begin and end, and the shares that they give the variants."""

from collections.abc import Sequence

from orchestrator.control.rollout.steps import Rollout
from orchestrator.errors import InputError
from orchestrator.spec.model import Spec


def still_valid(rollouts: Sequence[Rollout], spec: Spec) -> tuple[Rollout, ...]:
    return tuple(
        r
        for r in rollouts
        if (model := spec.models.get(r.variant)) and model.variant_of and model.weight == r.spec_weight
    )


def shares_of(spec: Spec, rollouts: Sequence[Rollout]) -> dict[str, dict[str, float]]:
    """By public name. What a rollout gains, the others lose in proportion."""
    shares = spec.shares()
    for rollout in rollouts:
        variants = shares[spec.public_name(rollout.variant)]
        others = 1 - variants[rollout.variant]
        for name, share in variants.items():
            is_base = name == spec.public_name(name)
            variants[name] = (share / others if others > 1e-9 else is_base) * (1 - rollout.share)
        variants[rollout.variant] = rollout.share
    return shares


def start(
    rollouts: Sequence[Rollout], spec: Spec, variant: str, shares: tuple[float, ...], hold_s: float, now_s: float
) -> tuple[Rollout, ...]:
    variants = [name for name, model in spec.models.items() if model.variant_of]
    if variant not in variants:
        raise InputError(f"{variant} is no variant; the models with `variantOf` are {', '.join(variants) or 'none'}")
    public_name = spec.public_name(variant)
    if running := [r for r in rollouts if r.is_running and spec.public_name(r.variant) == public_name]:
        raise InputError(f"{running[0]}; wait for it, or use --abort")
    if not (shares and list(shares) == sorted(set(shares)) and all(0 < share <= 1 for share in shares) and hold_s > 0):
        raise InputError("The steps must rise from above 0 to at most 100%, and each be held for longer than 0 s")
    share = shares_of(spec, rollouts)[public_name][variant]
    begun = Rollout(variant, shares, hold_s, spec.models[variant].weight, share, share, now_s)
    return (*(rollout for rollout in rollouts if rollout.variant != variant), begun)


def abort(rollouts: Sequence[Rollout], variant: str) -> tuple[Rollout, ...]:
    if all(rollout.variant != variant for rollout in rollouts):
        raise InputError(f"{variant} has no rollout")
    return tuple(r.rolled_back("it was aborted") if r.variant == variant else r for r in rollouts)
