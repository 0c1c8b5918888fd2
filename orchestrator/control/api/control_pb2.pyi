from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class StatusRequest(_message.Message):
    __slots__ = ("with_cache_hits",)
    WITH_CACHE_HITS_FIELD_NUMBER: _ClassVar[int]
    with_cache_hits: bool
    def __init__(self, with_cache_hits: bool = ...) -> None: ...

class PinRequest(_message.Message):
    __slots__ = ("model", "pools", "is_ratio", "for_s")
    class PoolsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    MODEL_FIELD_NUMBER: _ClassVar[int]
    POOLS_FIELD_NUMBER: _ClassVar[int]
    IS_RATIO_FIELD_NUMBER: _ClassVar[int]
    FOR_S_FIELD_NUMBER: _ClassVar[int]
    model: str
    pools: _containers.ScalarMap[str, int]
    is_ratio: bool
    for_s: float
    def __init__(self, model: _Optional[str] = ..., pools: _Optional[_Mapping[str, int]] = ..., is_ratio: bool = ..., for_s: _Optional[float] = ...) -> None: ...

class UnpinRequest(_message.Message):
    __slots__ = ("model", "roles")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    ROLES_FIELD_NUMBER: _ClassVar[int]
    model: str
    roles: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, model: _Optional[str] = ..., roles: _Optional[_Iterable[str]] = ...) -> None: ...

class PauseRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ResumeRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class RolloutRequest(_message.Message):
    __slots__ = ("variant", "steps", "hold_s", "abort")
    VARIANT_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    HOLD_S_FIELD_NUMBER: _ClassVar[int]
    ABORT_FIELD_NUMBER: _ClassVar[int]
    variant: str
    steps: _containers.RepeatedScalarFieldContainer[float]
    hold_s: float
    abort: bool
    def __init__(self, variant: _Optional[str] = ..., steps: _Optional[_Iterable[float]] = ..., hold_s: _Optional[float] = ..., abort: bool = ...) -> None: ...

class PurgeRequest(_message.Message):
    __slots__ = ("model",)
    MODEL_FIELD_NUMBER: _ClassVar[int]
    model: str
    def __init__(self, model: _Optional[str] = ...) -> None: ...

class Purged(_message.Message):
    __slots__ = ("workers", "files")
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    workers: int
    files: int
    def __init__(self, workers: _Optional[int] = ..., files: _Optional[int] = ...) -> None: ...

class VerifyRequest(_message.Message):
    __slots__ = ("model",)
    MODEL_FIELD_NUMBER: _ClassVar[int]
    model: str
    def __init__(self, model: _Optional[str] = ...) -> None: ...

class Verified(_message.Message):
    __slots__ = ("checks",)
    CHECKS_FIELD_NUMBER: _ClassVar[int]
    checks: _containers.RepeatedCompositeFieldContainer[Check]
    def __init__(self, checks: _Optional[_Iterable[_Union[Check, _Mapping]]] = ...) -> None: ...

class Check(_message.Message):
    __slots__ = ("model", "name", "verdict", "detail", "remedy")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    VERDICT_FIELD_NUMBER: _ClassVar[int]
    DETAIL_FIELD_NUMBER: _ClassVar[int]
    REMEDY_FIELD_NUMBER: _ClassVar[int]
    model: str
    name: str
    verdict: str
    detail: str
    remedy: str
    def __init__(self, model: _Optional[str] = ..., name: _Optional[str] = ..., verdict: _Optional[str] = ..., detail: _Optional[str] = ..., remedy: _Optional[str] = ...) -> None: ...

class UsageRequest(_message.Message):
    __slots__ = ("since_s", "client", "model", "start_s", "end_s", "cuts_s")
    SINCE_S_FIELD_NUMBER: _ClassVar[int]
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    START_S_FIELD_NUMBER: _ClassVar[int]
    END_S_FIELD_NUMBER: _ClassVar[int]
    CUTS_S_FIELD_NUMBER: _ClassVar[int]
    since_s: float
    client: str
    model: str
    start_s: float
    end_s: float
    cuts_s: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, since_s: _Optional[float] = ..., client: _Optional[str] = ..., model: _Optional[str] = ..., start_s: _Optional[float] = ..., end_s: _Optional[float] = ..., cuts_s: _Optional[_Iterable[float]] = ...) -> None: ...

class Usage(_message.Message):
    __slots__ = ("start_s", "end_s", "rows", "total", "periods", "gaps", "problems")
    START_S_FIELD_NUMBER: _ClassVar[int]
    END_S_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    PERIODS_FIELD_NUMBER: _ClassVar[int]
    GAPS_FIELD_NUMBER: _ClassVar[int]
    PROBLEMS_FIELD_NUMBER: _ClassVar[int]
    start_s: float
    end_s: float
    rows: _containers.RepeatedCompositeFieldContainer[UsageRow]
    total: UsageRow
    periods: _containers.RepeatedCompositeFieldContainer[Usage]
    gaps: _containers.RepeatedCompositeFieldContainer[Gap]
    problems: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, start_s: _Optional[float] = ..., end_s: _Optional[float] = ..., rows: _Optional[_Iterable[_Union[UsageRow, _Mapping]]] = ..., total: _Optional[_Union[UsageRow, _Mapping]] = ..., periods: _Optional[_Iterable[_Union[Usage, _Mapping]]] = ..., gaps: _Optional[_Iterable[_Union[Gap, _Mapping]]] = ..., problems: _Optional[_Iterable[str]] = ...) -> None: ...

class Gap(_message.Message):
    __slots__ = ("start_s", "end_s", "requests")
    START_S_FIELD_NUMBER: _ClassVar[int]
    END_S_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    start_s: float
    end_s: float
    requests: float
    def __init__(self, start_s: _Optional[float] = ..., end_s: _Optional[float] = ..., requests: _Optional[float] = ...) -> None: ...

class UsageRow(_message.Message):
    __slots__ = ("client", "model", "requests", "errors", "prompt_tokens", "cached_tokens", "output_tokens", "attainment", "untimed", "gpu_hours", "cost", "unpriced_gpu_hours", "estimated", "variants", "variant")
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    ERRORS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ATTAINMENT_FIELD_NUMBER: _ClassVar[int]
    UNTIMED_FIELD_NUMBER: _ClassVar[int]
    GPU_HOURS_FIELD_NUMBER: _ClassVar[int]
    COST_FIELD_NUMBER: _ClassVar[int]
    UNPRICED_GPU_HOURS_FIELD_NUMBER: _ClassVar[int]
    ESTIMATED_FIELD_NUMBER: _ClassVar[int]
    VARIANTS_FIELD_NUMBER: _ClassVar[int]
    VARIANT_FIELD_NUMBER: _ClassVar[int]
    client: str
    model: str
    requests: float
    errors: float
    prompt_tokens: float
    cached_tokens: float
    output_tokens: float
    attainment: float
    untimed: float
    gpu_hours: float
    cost: float
    unpriced_gpu_hours: float
    estimated: float
    variants: _containers.RepeatedCompositeFieldContainer[UsageRow]
    variant: str
    def __init__(self, client: _Optional[str] = ..., model: _Optional[str] = ..., requests: _Optional[float] = ..., errors: _Optional[float] = ..., prompt_tokens: _Optional[float] = ..., cached_tokens: _Optional[float] = ..., output_tokens: _Optional[float] = ..., attainment: _Optional[float] = ..., untimed: _Optional[float] = ..., gpu_hours: _Optional[float] = ..., cost: _Optional[float] = ..., unpriced_gpu_hours: _Optional[float] = ..., estimated: _Optional[float] = ..., variants: _Optional[_Iterable[_Union[UsageRow, _Mapping]]] = ..., variant: _Optional[str] = ...) -> None: ...

class RequestsRequest(_message.Message):
    __slots__ = ("id", "limit", "since_s", "client", "model", "start_s", "end_s")
    ID_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    SINCE_S_FIELD_NUMBER: _ClassVar[int]
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    START_S_FIELD_NUMBER: _ClassVar[int]
    END_S_FIELD_NUMBER: _ClassVar[int]
    id: str
    limit: int
    since_s: float
    client: str
    model: str
    start_s: float
    end_s: float
    def __init__(self, id: _Optional[str] = ..., limit: _Optional[int] = ..., since_s: _Optional[float] = ..., client: _Optional[str] = ..., model: _Optional[str] = ..., start_s: _Optional[float] = ..., end_s: _Optional[float] = ...) -> None: ...

class Requests(_message.Message):
    __slots__ = ("requests", "oldest_s")
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    OLDEST_S_FIELD_NUMBER: _ClassVar[int]
    requests: _containers.RepeatedCompositeFieldContainer[RequestRecord]
    oldest_s: float
    def __init__(self, requests: _Optional[_Iterable[_Union[RequestRecord, _Mapping]]] = ..., oldest_s: _Optional[float] = ...) -> None: ...

class RequestRecord(_message.Message):
    __slots__ = ("id", "time_s", "client", "model", "variant", "route", "status", "prompt_tokens", "cached_tokens", "output_tokens", "total_s", "gateway_s", "queue_s", "ttft_s", "itl_s", "attains", "prefill_worker", "decode_worker", "block_tokens", "prefix_hashes", "is_estimated", "prompt_estimate", "max_tokens")
    ID_FIELD_NUMBER: _ClassVar[int]
    TIME_S_FIELD_NUMBER: _ClassVar[int]
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    VARIANT_FIELD_NUMBER: _ClassVar[int]
    ROUTE_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_S_FIELD_NUMBER: _ClassVar[int]
    GATEWAY_S_FIELD_NUMBER: _ClassVar[int]
    QUEUE_S_FIELD_NUMBER: _ClassVar[int]
    TTFT_S_FIELD_NUMBER: _ClassVar[int]
    ITL_S_FIELD_NUMBER: _ClassVar[int]
    ATTAINS_FIELD_NUMBER: _ClassVar[int]
    PREFILL_WORKER_FIELD_NUMBER: _ClassVar[int]
    DECODE_WORKER_FIELD_NUMBER: _ClassVar[int]
    BLOCK_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PREFIX_HASHES_FIELD_NUMBER: _ClassVar[int]
    IS_ESTIMATED_FIELD_NUMBER: _ClassVar[int]
    PROMPT_ESTIMATE_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    id: str
    time_s: float
    client: str
    model: str
    variant: str
    route: str
    status: int
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    total_s: float
    gateway_s: float
    queue_s: float
    ttft_s: float
    itl_s: float
    attains: bool
    prefill_worker: str
    decode_worker: str
    block_tokens: int
    prefix_hashes: _containers.RepeatedScalarFieldContainer[str]
    is_estimated: bool
    prompt_estimate: int
    max_tokens: int
    def __init__(self, id: _Optional[str] = ..., time_s: _Optional[float] = ..., client: _Optional[str] = ..., model: _Optional[str] = ..., variant: _Optional[str] = ..., route: _Optional[str] = ..., status: _Optional[int] = ..., prompt_tokens: _Optional[int] = ..., cached_tokens: _Optional[int] = ..., output_tokens: _Optional[int] = ..., total_s: _Optional[float] = ..., gateway_s: _Optional[float] = ..., queue_s: _Optional[float] = ..., ttft_s: _Optional[float] = ..., itl_s: _Optional[float] = ..., attains: bool = ..., prefill_worker: _Optional[str] = ..., decode_worker: _Optional[str] = ..., block_tokens: _Optional[int] = ..., prefix_hashes: _Optional[_Iterable[str]] = ..., is_estimated: bool = ..., prompt_estimate: _Optional[int] = ..., max_tokens: _Optional[int] = ...) -> None: ...

class RecordsRequest(_message.Message):
    __slots__ = ("model", "start_s", "end_s", "cursor", "with_hashes")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    START_S_FIELD_NUMBER: _ClassVar[int]
    END_S_FIELD_NUMBER: _ClassVar[int]
    CURSOR_FIELD_NUMBER: _ClassVar[int]
    WITH_HASHES_FIELD_NUMBER: _ClassVar[int]
    model: str
    start_s: float
    end_s: float
    cursor: str
    with_hashes: bool
    def __init__(self, model: _Optional[str] = ..., start_s: _Optional[float] = ..., end_s: _Optional[float] = ..., cursor: _Optional[str] = ..., with_hashes: bool = ...) -> None: ...

class Records(_message.Message):
    __slots__ = ("requests", "cursor", "has_more")
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    CURSOR_FIELD_NUMBER: _ClassVar[int]
    HAS_MORE_FIELD_NUMBER: _ClassVar[int]
    requests: _containers.RepeatedCompositeFieldContainer[RequestRecord]
    cursor: str
    has_more: bool
    def __init__(self, requests: _Optional[_Iterable[_Union[RequestRecord, _Mapping]]] = ..., cursor: _Optional[str] = ..., has_more: bool = ...) -> None: ...

class HistoryRequest(_message.Message):
    __slots__ = ("model", "start_s", "end_s")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    START_S_FIELD_NUMBER: _ClassVar[int]
    END_S_FIELD_NUMBER: _ClassVar[int]
    model: str
    start_s: float
    end_s: float
    def __init__(self, model: _Optional[str] = ..., start_s: _Optional[float] = ..., end_s: _Optional[float] = ...) -> None: ...

class History(_message.Message):
    __slots__ = ("model", "requests", "events", "gaps", "problems", "time_s", "gpu_hours")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    EVENTS_FIELD_NUMBER: _ClassVar[int]
    GAPS_FIELD_NUMBER: _ClassVar[int]
    PROBLEMS_FIELD_NUMBER: _ClassVar[int]
    TIME_S_FIELD_NUMBER: _ClassVar[int]
    GPU_HOURS_FIELD_NUMBER: _ClassVar[int]
    model: str
    requests: float
    events: _containers.RepeatedCompositeFieldContainer[Event]
    gaps: _containers.RepeatedCompositeFieldContainer[Gap]
    problems: _containers.RepeatedScalarFieldContainer[str]
    time_s: float
    gpu_hours: float
    def __init__(self, model: _Optional[str] = ..., requests: _Optional[float] = ..., events: _Optional[_Iterable[_Union[Event, _Mapping]]] = ..., gaps: _Optional[_Iterable[_Union[Gap, _Mapping]]] = ..., problems: _Optional[_Iterable[str]] = ..., time_s: _Optional[float] = ..., gpu_hours: _Optional[float] = ...) -> None: ...

class Event(_message.Message):
    __slots__ = ("time_s", "text", "is_alert", "desired", "ready")
    class DesiredEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class ReadyEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    TIME_S_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    IS_ALERT_FIELD_NUMBER: _ClassVar[int]
    DESIRED_FIELD_NUMBER: _ClassVar[int]
    READY_FIELD_NUMBER: _ClassVar[int]
    time_s: float
    text: str
    is_alert: bool
    desired: _containers.ScalarMap[str, int]
    ready: _containers.ScalarMap[str, int]
    def __init__(self, time_s: _Optional[float] = ..., text: _Optional[str] = ..., is_alert: bool = ..., desired: _Optional[_Mapping[str, int]] = ..., ready: _Optional[_Mapping[str, int]] = ...) -> None: ...

class TrafficRequest(_message.Message):
    __slots__ = ("model", "cursor")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    CURSOR_FIELD_NUMBER: _ClassVar[int]
    model: str
    cursor: str
    def __init__(self, model: _Optional[str] = ..., cursor: _Optional[str] = ...) -> None: ...

class Traffic(_message.Message):
    __slots__ = ("requests", "cursor", "has_more", "has_gap", "time_s")
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    CURSOR_FIELD_NUMBER: _ClassVar[int]
    HAS_MORE_FIELD_NUMBER: _ClassVar[int]
    HAS_GAP_FIELD_NUMBER: _ClassVar[int]
    TIME_S_FIELD_NUMBER: _ClassVar[int]
    requests: _containers.RepeatedCompositeFieldContainer[RequestRecord]
    cursor: str
    has_more: bool
    has_gap: bool
    time_s: float
    def __init__(self, requests: _Optional[_Iterable[_Union[RequestRecord, _Mapping]]] = ..., cursor: _Optional[str] = ..., has_more: bool = ..., has_gap: bool = ..., time_s: _Optional[float] = ...) -> None: ...

class TimingsRequest(_message.Message):
    __slots__ = ("model",)
    MODEL_FIELD_NUMBER: _ClassVar[int]
    model: str
    def __init__(self, model: _Optional[str] = ...) -> None: ...

class Timings(_message.Message):
    __slots__ = ("reading", "decoding", "reading_kv_tokens", "decoding_kv_tokens", "startup_s", "accept_rates")
    READING_FIELD_NUMBER: _ClassVar[int]
    DECODING_FIELD_NUMBER: _ClassVar[int]
    READING_KV_TOKENS_FIELD_NUMBER: _ClassVar[int]
    DECODING_KV_TOKENS_FIELD_NUMBER: _ClassVar[int]
    STARTUP_S_FIELD_NUMBER: _ClassVar[int]
    ACCEPT_RATES_FIELD_NUMBER: _ClassVar[int]
    reading: _containers.RepeatedCompositeFieldContainer[Step]
    decoding: _containers.RepeatedCompositeFieldContainer[Step]
    reading_kv_tokens: int
    decoding_kv_tokens: int
    startup_s: float
    accept_rates: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, reading: _Optional[_Iterable[_Union[Step, _Mapping]]] = ..., decoding: _Optional[_Iterable[_Union[Step, _Mapping]]] = ..., reading_kv_tokens: _Optional[int] = ..., decoding_kv_tokens: _Optional[int] = ..., startup_s: _Optional[float] = ..., accept_rates: _Optional[_Iterable[float]] = ...) -> None: ...

class Step(_message.Message):
    __slots__ = ("duration_s", "prefill_tokens", "decode_requests", "kv_tokens")
    DURATION_S_FIELD_NUMBER: _ClassVar[int]
    PREFILL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    DECODE_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    KV_TOKENS_FIELD_NUMBER: _ClassVar[int]
    duration_s: float
    prefill_tokens: int
    decode_requests: int
    kv_tokens: int
    def __init__(self, duration_s: _Optional[float] = ..., prefill_tokens: _Optional[int] = ..., decode_requests: _Optional[int] = ..., kv_tokens: _Optional[int] = ...) -> None: ...

class ClientLoad(_message.Message):
    __slots__ = ("client", "tokens", "share")
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    client: str
    tokens: float
    share: float
    def __init__(self, client: _Optional[str] = ..., tokens: _Optional[float] = ..., share: _Optional[float] = ...) -> None: ...

class RolloutStatus(_message.Message):
    __slots__ = ("phase", "is_running", "text")
    PHASE_FIELD_NUMBER: _ClassVar[int]
    IS_RUNNING_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    phase: str
    is_running: bool
    text: str
    def __init__(self, phase: _Optional[str] = ..., is_running: bool = ..., text: _Optional[str] = ...) -> None: ...

class Status(_message.Message):
    __slots__ = ("time_s", "mode", "gpus", "gpu_budget", "models", "decisions", "problems", "heaviest_clients")
    class ModelsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: ModelStatus
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[ModelStatus, _Mapping]] = ...) -> None: ...
    TIME_S_FIELD_NUMBER: _ClassVar[int]
    MODE_FIELD_NUMBER: _ClassVar[int]
    GPUS_FIELD_NUMBER: _ClassVar[int]
    GPU_BUDGET_FIELD_NUMBER: _ClassVar[int]
    MODELS_FIELD_NUMBER: _ClassVar[int]
    DECISIONS_FIELD_NUMBER: _ClassVar[int]
    PROBLEMS_FIELD_NUMBER: _ClassVar[int]
    HEAVIEST_CLIENTS_FIELD_NUMBER: _ClassVar[int]
    time_s: float
    mode: str
    gpus: int
    gpu_budget: int
    models: _containers.MessageMap[str, ModelStatus]
    decisions: _containers.RepeatedCompositeFieldContainer[Decision]
    problems: _containers.RepeatedScalarFieldContainer[str]
    heaviest_clients: _containers.RepeatedCompositeFieldContainer[ClientLoad]
    def __init__(self, time_s: _Optional[float] = ..., mode: _Optional[str] = ..., gpus: _Optional[int] = ..., gpu_budget: _Optional[int] = ..., models: _Optional[_Mapping[str, ModelStatus]] = ..., decisions: _Optional[_Iterable[_Union[Decision, _Mapping]]] = ..., problems: _Optional[_Iterable[str]] = ..., heaviest_clients: _Optional[_Iterable[_Union[ClientLoad, _Mapping]]] = ...) -> None: ...

class ModelStatus(_message.Message):
    __slots__ = ("engine", "ttft_target_s", "itl_target_s", "attainment_target", "requests_per_s", "ttft_s", "itl_s", "attainment_estimate", "cached_share", "cache_hits", "revisions", "pools", "public_name", "share", "rollout", "versions", "acceptance_rate")
    class CacheHitsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    class PoolsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: PoolStatus
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[PoolStatus, _Mapping]] = ...) -> None: ...
    class VersionsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    ENGINE_FIELD_NUMBER: _ClassVar[int]
    TTFT_TARGET_S_FIELD_NUMBER: _ClassVar[int]
    ITL_TARGET_S_FIELD_NUMBER: _ClassVar[int]
    ATTAINMENT_TARGET_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_PER_S_FIELD_NUMBER: _ClassVar[int]
    TTFT_S_FIELD_NUMBER: _ClassVar[int]
    ITL_S_FIELD_NUMBER: _ClassVar[int]
    ATTAINMENT_ESTIMATE_FIELD_NUMBER: _ClassVar[int]
    CACHED_SHARE_FIELD_NUMBER: _ClassVar[int]
    CACHE_HITS_FIELD_NUMBER: _ClassVar[int]
    REVISIONS_FIELD_NUMBER: _ClassVar[int]
    POOLS_FIELD_NUMBER: _ClassVar[int]
    PUBLIC_NAME_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    ROLLOUT_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    ACCEPTANCE_RATE_FIELD_NUMBER: _ClassVar[int]
    engine: str
    ttft_target_s: float
    itl_target_s: float
    attainment_target: float
    requests_per_s: float
    ttft_s: float
    itl_s: float
    attainment_estimate: float
    cached_share: float
    cache_hits: _containers.ScalarMap[str, float]
    revisions: int
    pools: _containers.MessageMap[str, PoolStatus]
    public_name: str
    share: float
    rollout: RolloutStatus
    versions: _containers.ScalarMap[str, str]
    acceptance_rate: float
    def __init__(self, engine: _Optional[str] = ..., ttft_target_s: _Optional[float] = ..., itl_target_s: _Optional[float] = ..., attainment_target: _Optional[float] = ..., requests_per_s: _Optional[float] = ..., ttft_s: _Optional[float] = ..., itl_s: _Optional[float] = ..., attainment_estimate: _Optional[float] = ..., cached_share: _Optional[float] = ..., cache_hits: _Optional[_Mapping[str, float]] = ..., revisions: _Optional[int] = ..., pools: _Optional[_Mapping[str, PoolStatus]] = ..., public_name: _Optional[str] = ..., share: _Optional[float] = ..., rollout: _Optional[_Union[RolloutStatus, _Mapping]] = ..., versions: _Optional[_Mapping[str, str]] = ..., acceptance_rate: _Optional[float] = ...) -> None: ...

class PoolStatus(_message.Message):
    __slots__ = ("desired", "starting", "ready", "draining", "pending", "advised", "min", "max", "gpus_per_worker", "waiting", "skew", "reason", "detail", "pin", "load", "load_foretold", "load_ahead", "startup_s", "period_s", "role_changes")
    DESIRED_FIELD_NUMBER: _ClassVar[int]
    STARTING_FIELD_NUMBER: _ClassVar[int]
    READY_FIELD_NUMBER: _ClassVar[int]
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    PENDING_FIELD_NUMBER: _ClassVar[int]
    ADVISED_FIELD_NUMBER: _ClassVar[int]
    MIN_FIELD_NUMBER: _ClassVar[int]
    MAX_FIELD_NUMBER: _ClassVar[int]
    GPUS_PER_WORKER_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    SKEW_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    DETAIL_FIELD_NUMBER: _ClassVar[int]
    PIN_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    LOAD_FORETOLD_FIELD_NUMBER: _ClassVar[int]
    LOAD_AHEAD_FIELD_NUMBER: _ClassVar[int]
    STARTUP_S_FIELD_NUMBER: _ClassVar[int]
    PERIOD_S_FIELD_NUMBER: _ClassVar[int]
    ROLE_CHANGES_FIELD_NUMBER: _ClassVar[int]
    desired: int
    starting: int
    ready: int
    draining: int
    pending: int
    advised: int
    min: int
    max: int
    gpus_per_worker: int
    waiting: int
    skew: float
    reason: str
    detail: str
    pin: PinStatus
    load: float
    load_foretold: float
    load_ahead: float
    startup_s: float
    period_s: float
    role_changes: int
    def __init__(self, desired: _Optional[int] = ..., starting: _Optional[int] = ..., ready: _Optional[int] = ..., draining: _Optional[int] = ..., pending: _Optional[int] = ..., advised: _Optional[int] = ..., min: _Optional[int] = ..., max: _Optional[int] = ..., gpus_per_worker: _Optional[int] = ..., waiting: _Optional[int] = ..., skew: _Optional[float] = ..., reason: _Optional[str] = ..., detail: _Optional[str] = ..., pin: _Optional[_Union[PinStatus, _Mapping]] = ..., load: _Optional[float] = ..., load_foretold: _Optional[float] = ..., load_ahead: _Optional[float] = ..., startup_s: _Optional[float] = ..., period_s: _Optional[float] = ..., role_changes: _Optional[int] = ...) -> None: ...

class PinStatus(_message.Message):
    __slots__ = ("pools", "is_ratio", "until_s")
    class PoolsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    POOLS_FIELD_NUMBER: _ClassVar[int]
    IS_RATIO_FIELD_NUMBER: _ClassVar[int]
    UNTIL_S_FIELD_NUMBER: _ClassVar[int]
    pools: _containers.ScalarMap[str, int]
    is_ratio: bool
    until_s: float
    def __init__(self, pools: _Optional[_Mapping[str, int]] = ..., is_ratio: bool = ..., until_s: _Optional[float] = ...) -> None: ...

class Decision(_message.Message):
    __slots__ = ("time_s", "text")
    TIME_S_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    time_s: float
    text: str
    def __init__(self, time_s: _Optional[float] = ..., text: _Optional[str] = ...) -> None: ...
