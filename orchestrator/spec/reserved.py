"""vLLM settings that extra arguments and environment must not touch, and why."""

from collections.abc import Iterable, Iterator, Sequence

from orchestrator.spec.engine_args import arguments_in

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
        ["--decode-context-parallel-size", "-dcp", "--prefill-context-parallel-size", "-pcp"],
        "the engine's blocks would be larger than those of the router and the cache tiers",
    ),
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
        *("--attention-backend", "--attention-config", "--quantization", "--revision", "--hf-overrides"),
        *("--hf-config-path", "--disable-sliding-window", "--calculate-kv-scales", "--kv-cache-dtype-skip-layers"),
        *("--mamba-cache-dtype", "--mamba-ssm-cache-dtype", "--mamba-block-size"),
        *("VLLM_KV_CACHE_LAYOUT", "VLLM_ATTENTION_BACKEND", "VLLM_MLA_DISABLE", "VLLM_SSM_CONV_STATE_LAYOUT"),
    ],
    "pools with different KV layouts give wrong answers without an error; set it under `engine`, for all pools",
)


def forbidden(args: Sequence[str], env: Iterable[str], *, per_pool: bool) -> Iterator[tuple[str, str]]:
    """Each offence, as the section that holds it (`args` or `env`) and a message."""
    reserved = _OWNED | _KV_LAYOUT if per_pool else _OWNED
    for argument in arguments_in(args):
        if " " in argument.flag:
            yield "args", f"write {argument.words[0]!r:.60} as two items, or join them with ="
        elif name := next(filter(argument.names, reserved), None):
            yield "args", f"{name} cannot be set here: {reserved[name]}"
    for name in env:
        if name in reserved:
            yield "env", f"{name} cannot be set here: {reserved[name]}"
