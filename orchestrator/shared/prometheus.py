"""Reads a few names from a Prometheus page."""

from collections.abc import Iterator

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

RUNNING_REQUESTS = "dynamo_component_inflight_requests"
PROMPT_TOKENS = "vllm:prompt_tokens_by_source_total"
KV_IN_USE = "vllm:kv_cache_usage_perc"


def samples(page: str, *prefixes: str) -> Iterator[Sample]:
    # The parser is slow, and most of a page is of no use here.
    wanted = "\n".join(line for line in page.splitlines() if line.startswith(prefixes))
    return (sample for family in text_string_to_metric_families(wanted) for sample in family.samples)


def total(page: str, name: str, **labels: str) -> float:
    return sum(s.value for s in samples(page, name) if s.name == name and labels.items() <= s.labels.items())
