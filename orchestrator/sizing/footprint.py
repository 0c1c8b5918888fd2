"""What a model takes of one worker's GPUs: its weights, and the KV of its requests."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from orchestrator.sizing.architecture import KvCache, RecurrentState, Use, Weight
from orchestrator.sizing.shape import ModelShape
from orchestrator.spec.choices import EngineKind
from orchestrator.spec.engine_args import keeps_all_kv, number_of, value_of
from orchestrator.spec.gpus import ASSUMED_GPU, Gpu, find_gpu
from orchestrator.spec.model import Model, Pool
from orchestrator.spec.units import GIB

_MEMORY_SHARE = 0.92  # vLLM's default
_WORKING_BYTES = 2 * GIB  # per GPU, for activations, CUDA graphs and buffers; low, so that few refusals are false
_STATES_PER_REQUEST = 2  # with prefix caching, vLLM keeps a running state and a checkpoint
_CONTEXT_TOKENS = 2048  # what vLLM takes for a model that states none


def gpu_of(model: Model, pool: Pool) -> Gpu:
    return find_gpu(name) if (name := pool.gpu or model.simulated.gpu) else ASSUMED_GPU


def names_a_gpu(model: Model) -> bool:
    return bool(model.simulated.gpu or any(pool.gpu for pool in model.pools.by_role().values()))


def is_on_gpus(model: Model) -> bool:
    """Real ones, or simulated ones of a named type."""
    return model.engine.kind is EngineKind.GPU or (model.engine.kind is EngineKind.MOCK and names_a_gpu(model))


def value_bytes(model: Model) -> int:
    return 4 if model.engine.dtype == "float32" else 2  # vLLM's `auto` serves even float32 checkpoints in 16 bits


def kv_value_bytes(model: Model, shape: ModelShape | None = None) -> int:
    return 1 if model.engine.kv_cache_dtype != "auto" or (shape and shape.has_fp8_kv) else value_bytes(model)


@dataclass(frozen=True)
class Footprint:
    """KV is counted for one data-parallel rank, over all of that rank's GPUs."""

    model: Model
    pool: Pool
    shape: ModelShape

    @property
    def tensor_parallel(self) -> int:
        return 1 if self.model.engine.kind is EngineKind.CPU else self.pool.tensor_parallel

    @property
    def longest_request(self) -> int:
        return self.model.engine.max_model_len or self.shape.context_tokens or _CONTEXT_TOKENS

    @property
    def weight_bytes_per_gpu(self) -> int:
        plain_bits = 8 * value_bytes(self.model)
        bits = sum(one.parameters * (one.bits or plain_bits) * self._share(one) for one in self.shape.weights)
        return round(bits * self._largest_stage_share / 8)

    @property
    def _largest_stage_share(self) -> float:
        """Of the layers. That stage's GPUs fill first, and every stage holds as many tokens as they do."""
        return math.ceil(self.shape.layers / self.pool.pipeline_parallel) / self.shape.layers

    def _share(self, weight: Weight) -> float:
        if weight.use is not Use.EXPERTS:
            return 1 / min(self.tensor_parallel, weight.max_shards or self.tensor_parallel)
        devices, experts = self.tensor_parallel * self.pool.data_parallel, self.shape.experts
        return math.ceil(experts / devices) / experts if self.pool.expert_parallel else 1 / devices

    @property
    def free_bytes(self) -> int:
        """What the weights leave for a rank's KV. Negative if they do not fit."""
        # vLLM ignores its share of the memory when it is given the cache's size.
        share = 1 if self.model.engine.kv_cache_size else self._setting("--gpu-memory-utilization", _MEMORY_SHARE)
        weights = max(self.weight_bytes_per_gpu - self._setting("--cpu-offload-gb", 0) * GIB, 0)
        per_gpu = gpu_of(self.model, self.pool).memory_bytes * share - weights - _WORKING_BYTES
        return int(per_gpu / self._largest_stage_share) * self.tensor_parallel

    @property
    def kv_bytes_per_token(self) -> int:
        """Over all layers, those with a window too."""
        return round(sum(map(self._token_bytes, self.shape.caches)))

    def request_bytes(self, tokens: int) -> int:
        slack = self.model.engine.block_size
        attention = sum(
            self._token_bytes(cache) * min(tokens, window + slack if (window := self.window_of(cache)) else tokens)
            for cache in self.shape.caches
        )
        return round(attention + self._states_bytes)

    def bytes_to_start(self, tokens: int) -> int:
        """vLLM refuses to start unless one request of the longest kind fits."""
        layers = Counter((self.window_of(cache), self._token_bytes(cache)) for cache in self.shape.caches)
        if not any(window for window, _ in layers):
            return self.request_bytes(tokens)
        # Layers of each kind are cut into groups of one size, and the last group is padded.
        fewest, most = min(layers.values()), max(layers.values())
        group = most if most < 1.5 * fewest else fewest
        attention = sum(
            math.ceil(count / group) * group * token_bytes * self._slots(tokens, window)
            for (window, token_bytes), count in layers.items()
        )
        return round(attention + self._states_bytes)

    def _slots(self, tokens: int, window: int | None) -> int:
        """Beside its window, a layer keeps the tokens of the steps in flight, and a block that the window cuts."""
        block = self.model.engine.block_size
        if not window:
            return math.ceil(tokens / block) * block
        return (math.ceil(min(window - 1 + self._tokens_in_flight, tokens) / block) + 1) * block

    @property
    def _tokens_in_flight(self) -> float:
        """Of two steps, since vLLM schedules the next while one runs. Their default size goes by the GPU."""
        gpu = gpu_of(self.model, self.pool)
        is_small = gpu.memory_bytes < 70 * GIB or gpu.name.startswith("a100") or not is_on_gpus(self.model)
        usual = 2048 if is_small else 8192 if gpu.memory_bytes < 160 * GIB else 16_384
        is_serial = value_of([*self.model.engine.args, *self.pool.args], "--no-async-scheduling") is not None
        return self._setting("--max-num-batched-tokens", usual) * (1 if is_serial else 2)

    @property
    def _states_bytes(self) -> float:
        state_block = self.block_tokens * self._token_bytes(self.shape.caches[0])
        return _STATES_PER_REQUEST * len(self.shape.states) * state_block

    @cached_property
    def _keeps_all_kv(self) -> bool:
        return keeps_all_kv(self.model, self.pool)

    def tokens_in(self, size_bytes: int, request_tokens: int) -> int:
        """With windows or recurrent layers, this depends on how long the requests are."""
        return size_bytes * request_tokens // self.request_bytes(request_tokens)

    def full_attention_share(self, request_tokens: int) -> float:
        """Of a request's KV, what the layers that keep every token take."""
        growing = sum(self._token_bytes(cache) for cache in self.shape.caches if not self.window_of(cache))
        return growing * request_tokens / self.request_bytes(request_tokens)

    def window_of(self, cache: KvCache) -> int | None:
        return None if self._keeps_all_kv else cache.window_tokens

    @property
    def block_tokens(self) -> int:
        """vLLM enlarges its blocks until one of them can hold a recurrent layer's state."""
        asked = self.model.engine.block_size
        state_bytes = max(map(self._state_bytes, self.shape.states), default=1)
        return asked * math.ceil(state_bytes / (asked * self._token_bytes(self.shape.caches[0])))

    def _token_bytes(self, cache: KvCache) -> float:
        """With more GPUs than KV heads, each GPU keeps a copy of one head."""
        size = cache.value_bytes or kv_value_bytes(self.model, self.shape)
        per_head = cache.values_per_head * size + (cache.fp8_extra_bytes if size == 1 else 0)
        return max(cache.heads, self.tensor_parallel) * per_head

    def _state_bytes(self, state: RecurrentState) -> int:
        size = value_bytes(self.model)
        return state.conv_values * size + state.state_values * (4 if state.is_float32 else size)

    def _setting(self, flag: str, default: float) -> float:
        return number_of(self.model, self.pool, flag, default)
