"""The rules that span sections of the spec: what cannot work, and what would disappoint."""

from collections.abc import Iterator, Mapping

from orchestrator.pools import PoolKey, Role
from orchestrator.sizing.cache_rules import review_cache, review_tiers
from orchestrator.sizing.fit import review_fit, review_hybrid, review_layout
from orchestrator.sizing.footprint import Footprint, is_on_gpus
from orchestrator.sizing.memory import memory_parts
from orchestrator.sizing.pairing import review_pairing, review_role_change
from orchestrator.sizing.shape import ModelShape
from orchestrator.spec.choices import (
    REASONING_PARSERS,
    TOOL_CALL_PARSERS,
    EngineKind,
    LocalPrefill,
    RouterMode,
    RouterQueue,
    SpeculationMethod,
)
from orchestrator.spec.document import Finding, Severity, error, note, warning
from orchestrator.spec.engine_args import drafting_of, forbidden, states_speculation
from orchestrator.spec.gpus import find_gpu
from orchestrator.spec.model import MAX_DRAFT_TOKENS, Model, Pool, Spec
from orchestrator.spec.units import MIB, format_size

_MIN_SHARED_MEMORY = 256 * MIB
_BLOCK_MULTIPLE = {EngineKind.CPU: 32, EngineKind.GPU: 16, EngineKind.MOCK: 2}


def review(spec: Spec, shapes: Mapping[str, ModelShape | None]) -> Iterator[Finding]:
    yield from _budget(spec)
    yield from _variants(spec)
    yield from _adapters(spec)
    yield from _priorities(spec)
    yield from _clients_models(spec)
    for name, model in spec.models.items():
        findings = list(_model(model, shapes[name]))
        if not any(finding.severity is Severity.ERROR for finding in findings):
            findings += _prices(spec, name)
        for finding in findings:
            yield Finding(finding.severity, ("models", name, *finding.path), finding.message)


def _budget(spec: Spec) -> Iterator[Finding]:
    budget = spec.gpu_budget
    minimum = sum(pool.min * pool.gpus for _, pool in spec.pools())
    initial = sum(pool.initial_size * pool.gpus for _, pool in spec.pools())
    if budget and minimum > budget:
        yield error(f"the pools' minimums need {minimum} GPUs, but the budget is {budget}; lower a `min`", "gpuBudget")
    elif budget and initial > budget:
        yield error(f"the pools start on {initial} GPUs, but the budget is {budget}; lower an `initial`", "gpuBudget")
    for name, model in spec.models.items() if budget and minimum <= budget else ():
        pools = model.pools.by_role()
        floors: dict[tuple[str | int, ...], Mapping[Role, int]] = {("pools",): dict.fromkeys(pools, 1)}
        floors |= {("schedule", index): floor.min for index, floor in enumerate(model.schedule)}
        for where, sizes in floors.items():
            needed = minimum + sum(max(sizes.get(role, 0) - pool.min, 0) * pool.gpus for role, pool in pools.items())
            if needed > (budget or 0):
                message = f"with the other minimums this needs {needed} GPUs, but gpuBudget is {budget}"
                yield error(message, "models", name, *where)


def _variants(spec: Spec) -> Iterator[Finding]:
    bases = [name for name, model in spec.models.items() if not model.variant_of]
    for name, model in spec.models.items():
        if model.variant_of and model.variant_of not in bases:
            yield error(f"name a model that is no variant itself: {', '.join(bases)}", "models", name, "variantOf")
        elif model.weight and not model.variant_of:
            yield error("only a variant has a weight; its base gets the rest", "models", name, "weight")
        elif sum(other.weight for other in spec.models.values() if other.variant_of == name) > 1 + 1e-9:
            yield error("the weights of its variants add up to more than 100%", "models", name)


def _adapters(spec: Spec) -> Iterator[Finding]:
    owners = dict.fromkeys(spec.models, "")
    for name, model in spec.models.items():
        for adapter in model.adapters:
            if owners.setdefault(adapter, spec.public_name(name)) != spec.public_name(name):
                yield error("a model, or another model's adapter, has this name", "models", name, "adapters", adapter)
        base = spec.models.get(model.variant_of or name)
        if base and base.adapters.keys() != model.adapters.keys():
            yield error("a variant needs adapters of the same names as its base's", "models", name, "adapters")


def _clients_models(spec: Spec) -> Iterator[Finding]:
    offered = {*spec.shares(), *(adapter for model in spec.models.values() for adapter in model.adapters)}
    for client, terms in spec.gateway.clients.items():
        for name in sorted(set(terms.models or ()) - offered):
            yield warning(f"no model or adapter is served as {name!r:.60}", "gateway", "clients", client, "models")


def _priorities(spec: Spec) -> Iterator[Finding]:
    if len(spec.gateway.priorities) > 1:
        for name, model in spec.models.items():
            if model.router.mode is not RouterMode.KV or model.router.queue is RouterQueue.NONE:
                yield warning("without the router's queue, clients' priorities do nothing", "models", name, "router")


def _prices(spec: Spec, name: str) -> Iterator[Finding]:
    for role in spec.models[name].pools.by_role():
        if spec.prices and spec.price(PoolKey(name, role)) is None:
            yield warning("`usage` cannot price this pool; give it a `gpu` that `prices` has", "pools", role)


def _model(model: Model, shape: ModelShape | None) -> Iterator[Finding]:
    try:
        if model.simulated.gpu:
            find_gpu(model.simulated.gpu)
    except ValueError as unknown:
        yield error(str(unknown), "simulated", "gpu")
        return
    yield from _source(model, shape)
    yield from _parsers(model)
    yield from _engine(model, shape)
    yield from review_cache(model, shape)
    yield from _schedule(model)
    yield from _local_prefill(model)
    yield from _speculation(model, shape)
    yield from review_pairing(model, shape)
    yield from review_role_change(model)
    for role, pool in model.pools.by_role().items():
        yield from _bounds(role, pool)
        yield from _devices(model, role, pool, shape)
        yield from _memory(model, role, pool, shape)
        yield from review_tiers(model, role, shape)
        for section, message in forbidden(pool.args, pool.env, per_pool=role is not Role.AGGREGATED):
            yield error(message, "pools", role, section)


def _source(model: Model, shape: ModelShape | None) -> Iterator[Finding]:
    if shape is None:
        yield note("cannot read or size the model's config.json, so the checks that need it are skipped", "source")
        return
    if not shape.is_weighed:
        yield note(f"its quantization, {shape.quantization!r:.40}, is unknown, so the fit is not checked", "source")
    if model.engine.kind is EngineKind.MOCK:
        return
    if shape.quantization == "bitsandbytes" and not model.engine.image:
        yield warning("trimtab's vLLM has no bitsandbytes; use an engine.image that has, or AWQ or GPTQ", "source")
    yield from review_hybrid(model, shape)


def _parsers(model: Model) -> Iterator[Finding]:
    for key, name, known in (
        ("toolCallParser", model.tool_call_parser, TOOL_CALL_PARSERS),
        ("reasoningParser", model.reasoning_parser, REASONING_PARSERS),
    ):
        if name and name not in known:
            say = warning if model.engine.image else error  # another image may have a newer Dynamo
            yield say(f"Dynamo has no such parser; it has {', '.join(known)}", key)


def _engine(model: Model, shape: ModelShape | None) -> Iterator[Finding]:
    engine = model.engine
    multiple = _BLOCK_MULTIPLE[engine.kind]
    if engine.block_size % multiple:
        yield error(f"must be a multiple of {multiple} on the {engine.kind} engine", "engine", "blockSize")
    context = shape.context_tokens if shape and engine.kind is not EngineKind.MOCK else None
    # Extra arguments can stretch the context, with RoPE scaling for instance.
    if context and (engine.max_model_len or 0) > context and not (engine.args or engine.env):
        yield error(f"the model takes at most {context:,} tokens; set that or less", "engine", "maxModelLen")
    for section, message in forbidden(engine.args, engine.env, per_pool=False):
        yield error(message, "engine", section)


def _schedule(model: Model) -> Iterator[Finding]:
    pools = model.pools.by_role()
    for index, floor in enumerate(model.schedule):
        for role, size in floor.min.items():
            where = ("schedule", index, "min", role)
            if role in pools and size > pools[role].max:
                yield error(f"{size} is above the pool's max ({pools[role].max})", *where)
            elif role not in pools and not (role is Role.ENCODE and model.engine.kind is EngineKind.MOCK):
                yield error(f"there is no such pool; the pools are {', '.join(pools)}", *where)


def _local_prefill(model: Model) -> Iterator[Finding]:
    if model.router.local_prefill is LocalPrefill.NEVER:
        return
    where = ("router", "localPrefill")
    if model.router.mode is not RouterMode.KV or model.pools.aggregated:
        yield error("this needs prefill and decode pools, and `mode: kv`", *where)
    elif model.pools.encode:
        yield error("decode workers cannot read what an encode pool has made; remove this key", *where)


def _speculation(model: Model, shape: ModelShape | None) -> Iterator[Finding]:
    drafting, rates = drafting_of(model), model.simulated.accept_rates
    if rates and drafting and len(rates) != min(drafting.tokens, MAX_DRAFT_TOKENS):
        yield error(f"give one rate for each of the {drafting.tokens} drafted tokens", "simulated", "acceptRates")
    if not model.speculation:
        return
    if any(states_speculation([*model.engine.args, *pool.args]) for pool in model.pools.by_role().values()):
        yield error("`args` set speculative decoding too; keep one of the two", "speculation")
    elif model.speculation.method is SpeculationMethod.MTP and shape and not shape.mtp_layers:
        yield error("this model has no layers for multi-token prediction; use ngram or eagle3", "speculation", "method")


def _bounds(role: Role, pool: Pool) -> Iterator[Finding]:
    if pool.min > pool.max:
        yield error(f"min ({pool.min}) is above max ({pool.max})", "pools", role, "min")
    elif not pool.min <= pool.initial_size <= pool.max:
        yield error(f"must lie between min ({pool.min}) and max ({pool.max})", "pools", role, "initial")


def _devices(model: Model, role: Role, pool: Pool, shape: ModelShape | None) -> Iterator[Finding]:
    if fault := next(review_layout(model, role, pool, shape), None):
        yield fault
    elif shape and shape.is_weighed and is_on_gpus(model) and role is not Role.ENCODE:
        yield from review_fit(role, Footprint(model, pool, shape))


def _memory(model: Model, role: Role, pool: Pool, shape: ModelShape | None) -> Iterator[Finding]:
    if pool.shared_memory and pool.shared_memory < _MIN_SHARED_MEMORY:
        minimum = format_size(_MIN_SHARED_MEMORY)
        yield error(f"vLLM's processes talk through /dev/shm; give it {minimum} or more", "pools", role, "sharedMemory")
    parts = memory_parts(model, role, shape)
    if pool.memory and pool.memory < sum(parts.values()):
        detail = ", ".join(f"{format_size(size)} for {part}" for part, size in parts.items())
        needs = f"a worker needs {format_size(sum(parts.values()))} ({detail})"
        yield error(f"{format_size(pool.memory)} is too little: {needs}", "pools", role, "memory")
