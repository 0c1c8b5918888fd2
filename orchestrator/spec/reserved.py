"""vLLM settings that extra arguments and environment must not touch, and why."""

from collections.abc import Iterable, Iterator

_ONE_HASH = "every process must hash prefixes alike, so trimtab pins it"
_WIRING = "trimtab wires it for each worker"
_PER_GPU = "a worker is one node, whose GPUs are laid out by its pool's `gpus` and `dataParallel`"

_OWNED = {
    "--block-size": "the router, engines and LMCache share one block size; set engine.blockSize",
    "--max-model-len": "set engine.maxModelLen",
    "--dtype": "set engine.dtype",
    "--kv-cache-dtype": "set engine.kvCacheDtype",
    "--kv-cache-memory-bytes": "set engine.kvCacheSize",
    "--enable-lora": "set adapters",
    "--model": "set source",
    "--served-model-name": "the name is the model's key under `models`",
    "--config": "it would hide settings from these checks; list its arguments instead",
    "--no-enable-prefix-caching": "KV routing and the cache tiers need prefix caching",
    "--scheduler-cls": "the autoscaler reads step timings from Dynamo's scheduler",
    **dict.fromkeys(["--prefix-caching-hash-algo", "PYTHONHASHSEED"], _ONE_HASH),
    **dict.fromkeys(
        ["--tensor-parallel-size", "-tp", "--pipeline-parallel-size", "-pp", "--data-parallel-size", "-dp"], _PER_GPU
    ),
    **dict.fromkeys(["--data-parallel-size-local", "-dpl", "--nnodes", "CUDA_VISIBLE_DEVICES"], _PER_GPU),
    **dict.fromkeys(
        [
            *("--kv-transfer-config", "--kv-events-config", "--disaggregation-mode", "--endpoint", "--namespace"),
            *("--discovery-backend", "DYN_DISCOVERY_BACKEND", "DYN_FILE_KV", "DYN_NAMESPACE", "DYN_SYSTEM_PORT"),
            *("DYN_FORWARDPASS_METRIC_PORT", "VLLM_NIXL_SIDE_CHANNEL_PORT"),
        ],
        _WIRING,
    ),
}
_KV_LAYOUT = dict.fromkeys(
    [
        *("--attention-backend", "--attention-config", "--quantization", "-q", "--revision", "--hf-overrides"),
        *("--calculate-kv-scales", "VLLM_KV_CACHE_LAYOUT", "VLLM_ATTENTION_BACKEND"),
    ],
    "pools with different KV layouts give wrong answers without an error; set it under `engine`, for all pools",
)


def forbidden(args: Iterable[str], env: Iterable[str], *, per_pool: bool) -> Iterator[tuple[str, str]]:
    """Each offence, as the section that holds it (`args` or `env`) and a message."""
    reserved = _OWNED | _KV_LAYOUT if per_pool else _OWNED
    for arg in args:
        flag = arg.partition("=")[0].partition(" ")[0].partition(".")[0].replace("_", "-")
        abbreviates = flag.startswith("--") and flag != "--"  # vLLM takes any unambiguous beginning of a flag
        name = next((name for name in reserved if name == flag or (abbreviates and name.startswith(flag))), None)
        if name:
            yield "args", f"{name} cannot be set here: {reserved[name]}"
        elif arg.startswith("--") and " " in arg.partition("=")[0]:
            yield "args", f"write {arg!r:.60} as two items, or join them with ="
    for name in env:
        if name in reserved:
            yield "env", f"{name} cannot be set here: {reserved[name]}"
