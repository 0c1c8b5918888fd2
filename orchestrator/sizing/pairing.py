"""Whether prefill can hand its KV to decode. Left to NIXL, a mismatch shows only as prompts that are computed twice."""

from collections.abc import Iterator

from orchestrator.sizing.footprint import gpu_of, is_on_gpus
from orchestrator.sizing.shape import ModelShape
from orchestrator.spec.document import Finding, error, note
from orchestrator.spec.engine_args import SHARED_SETTINGS, arguments_in
from orchestrator.spec.gpus import BLACKWELL, INTEL
from orchestrator.spec.model import Model, Pool

# What vLLM hashes for NIXL's handshake, and why it is alike in both pools. A test holds this against vLLM's own list.
HANDSHAKE = {
    **dict.fromkeys(("vllm_version", "nixl_connector_version"), "a model has one image"),
    **dict.fromkeys(("model", "dtype", "cache_dtype", "transfer_mode"), "no pool's `args` may set it"),
    **dict.fromkeys(("num_kv_heads", "head_size", "num_hidden_layers"), "only `engine.args` may override the model"),
    **dict.fromkeys(("is_hma_enabled", "speculative_config"), "a pool takes it over from the other, or is refused"),
    "attn_backend_name": "GPUs of different generations are given one backend, or are refused",
}
_FLASH_ATTENTION, _FLASHINFER = "FLASH_ATTN", "FLASHINFER"
_OF_THE_POOL = {"min", "max", "initial"}  # and not of its workers
_MAY_HOLD_SECRETS = ("args", "env", "pod")
_FLASHINFER_HEAD_SIZES = (64, 128, 256)


def common_backend(model: Model) -> str | None:
    """The attention backend to give both pools, if their GPUs might each pick another and the spec names none."""
    generations = _generations(model)
    names_one = any(
        argument.names("--attention-backend")
        or (argument.names("--attention-config") and "backend" in argument.key + argument.value)
        for argument in arguments_in(model.engine.args)
    )
    if len(generations) < 2 or names_one:
        return None
    return _FLASH_ATTENTION if model.engine.kv_cache_dtype == "auto" else _FLASHINFER


def review_pairing(model: Model, shape: ModelShape | None) -> Iterator[Finding]:
    prefill, decode = model.pools.prefill, model.pools.decode
    if not prefill or not decode:
        return
    for setting in SHARED_SETTINGS:
        if setting.of(model, prefill) != setting.of(model, decode):
            message = f"NIXL sends no KV between pools that differ in {setting.flag}; set it once, in engine.args"
            yield error(message, "pools", "decode", "args")
    if is_on_gpus(model):
        yield from _review_backend(model, shape)
        yield from _review_tensor_parallelism(prefill, decode, shape)


def review_role_change(model: Model) -> Iterator[Finding]:
    if not model.role_change:
        return
    prefill, decode = model.pools.prefill, model.pools.decode
    if not prefill or not decode:
        yield error("an aggregated pool has one role; remove this key, or use prefill and decode pools", "roleChange")
        return
    if model.pools.encode:
        yield error("only prefill workers can read what an encode pool has made; remove one of the two", "roleChange")
    if model.adapters:
        yield error("a worker's adapters are registered for one role; remove adapters, or this key", "roleChange")
    of_prefill, of_decode = (_what_a_worker_keeps(model, pool) for pool in (prefill, decode))
    for key in (key for key in of_prefill if of_prefill[key] != of_decode[key]):
        values = "" if key in _MAY_HOLD_SECRETS else f" ({of_prefill[key]} on prefill and {of_decode[key]} here)"
        message = f"roleChange needs like workers, and a running one cannot change this{values}; make both pools alike"
        yield error(message, "pools", "decode", key)


def _what_a_worker_keeps(model: Model, pool: Pool) -> dict[str, object]:
    stated = pool.model_dump(include=Pool.model_fields.keys() - _OF_THE_POOL)
    return stated | {"gpu": gpu_of(model, pool).name, "sharedMemory": model.shared_memory_of(pool)}


def _generations(model: Model) -> set[str]:
    pools = filter(None, (model.pools.prefill, model.pools.decode))
    return {generation for pool in pools if (generation := gpu_of(model, pool).generation)}


def _review_backend(model: Model, shape: ModelShape | None) -> Iterator[Finding]:
    if not (backend := common_backend(model)):
        return
    where, generations = ("pools", "decode", "gpu"), _generations(model)
    if obstacle := _obstacle(backend, generations, shape):
        fix = "use GPUs of one generation, or name an --attention-backend for both in engine.args"
        yield error(f"NIXL needs one attention backend in both pools, and {obstacle}; {fix}", *where)
    elif BLACKWELL in generations or backend == _FLASHINFER:
        yield note(f"so that NIXL can pair them, both pools use {backend}, which may be slower on one", *where)


def _obstacle(backend: str, generations: set[str], shape: ModelShape | None) -> str | None:
    if INTEL in generations:
        return "Intel's GPUs share none with NVIDIA's"
    if backend == _FLASHINFER and BLACKWELL in generations:
        return "with FP8 KV, Blackwell's has pages of another size"
    if not shape:  # vLLM refuses to start with a backend that cannot serve the model
        return None
    if shape.is_latent or shape.has_unusual_attention:
        return "each of these generations has its own for this model's kind of attention"
    if shape.has_fp8_kv and backend == _FLASH_ATTENTION:
        return "this checkpoint's FP8 KV needs another, which `kvCacheDtype: fp8` selects"
    largest_head = max(cache.values_per_head for cache in shape.caches) / 2
    is_served = largest_head in _FLASHINFER_HEAD_SIZES if backend == _FLASHINFER else largest_head <= 256
    if not is_served or (BLACKWELL in generations and largest_head > 128):
        return f"they share none with one page size for heads of {largest_head:g} values"
    return None


def _review_tensor_parallelism(prefill: Pool, decode: Pool, shape: ModelShape | None) -> Iterator[Finding]:
    sends, receives = prefill.tensor_parallel, decode.tensor_parallel
    cannot = f"NIXL cannot send KV from a tensor parallelism of {sends} on prefill to one of {receives} on decode"
    if sends % receives and receives % sends:
        yield error(f"{cannot}; make one a multiple of the other", "pools", "decode", "gpus")
    elif shape and not (shape.is_latent or shape.states) and sends > max(receives, shape.kv_heads):
        fix = f"give prefill at most {max(receives, shape.kv_heads)}, or decode {sends}"
        yield error(f"{cannot}, as the model has only {shape.kv_heads} KV heads; {fix}", "pools", "prefill", "gpus")
