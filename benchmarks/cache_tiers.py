"""TTFT of one prompt when cold, from LMCache's RAM tier and from its disk tier, on the real CPU engine."""

import tempfile
from pathlib import Path
from statistics import fmean

from tests.support.client import ask, fresh_prompt, metric
from tests.support.deployment import running
from tests.support.specs import write_spec

PROMPT_TOKENS = 1800
ROUNDS = 2


def main():
    with tempfile.TemporaryDirectory() as folder:
        cache = {"cpu": "512Mi", "disk": {"size": "2Gi", "path": "kv"}}
        pools = {"prefill": {"max": 1}, "decode": {"max": 1}}
        with running(write_spec(Path(folder), engine={"kind": "cpu"}, cache=cache, pools=pools)) as up:
            ask(up.url, "Warm up.")
            rounds = [measure(up) for _ in range(ROUNDS)]
    cold_s, ram_s, disk_s = map(fmean, zip(*rounds, strict=True))
    print(f"real (cpu engine), {PROMPT_TOKENS} prompt tokens, mean of {ROUNDS}")
    print(f"cold {cold_s * 1000:.0f} ms")
    for tier, ttft_s in (("RAM", ram_s), ("disk", disk_s)):
        print(f"{tier} hit {ttft_s * 1000:.0f} ms, {cold_s / ttft_s:.1f}x faster")


def measure(up):
    server, prompt = up.port_url("prefill-0", "cache_stats"), fresh_prompt(PROMPT_TOKENS)

    def evict_from_vllm():
        for _ in range(2):
            ask(up.url, fresh_prompt(1200))

    def hit(tier):
        name = f"lmcache_mp_lookup_hit_{tier}_tokens_total"
        before = metric(server, name)
        ttft_s = ask(up.url, prompt).ttft_s
        up.wait_for(lambda: metric(server, name) - before >= PROMPT_TOKENS, 10)
        return ttft_s

    cold_s = ask(up.url, prompt).ttft_s
    evict_from_vllm()
    ram_s = hit("l1")
    evict_from_vllm()
    up.clear_ram_tier("prefill-0")
    return cold_s, ram_s, hit("l2")


if __name__ == "__main__":
    main()
