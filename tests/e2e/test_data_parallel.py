"""Workers of several data-parallel ranks, under `up`."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from orchestrator.sources.mock_tokenizer import write_tokenizer
from tests.support.client import ask, fresh_prompt
from tests.support.deployment import running
from tests.support.load import errors, load
from tests.support.specs import CONFIG_8B, QUICK_CPU, linear_profile, offline_model, write_spec

pytestmark = pytest.mark.slow

TWO_RANKS = {"gpus": 2, "dataParallel": 2}


def ranks_that_serve(up, count):
    seen = {"prefill": set(), "decode": set()}

    def all_seen():
        route = ask(up.telling_url, fresh_prompt(40)).nvext["worker_id"]
        for role, ranks in seen.items():
            ranks.add(route[f"{role}_dp_rank"])
        return all(len(ranks) >= count for ranks in seen.values())

    up.wait_for(all_seen, 120)
    return seen


def test_every_rank_serves_and_the_autoscaler_counts_workers_not_ranks(tmp_path):
    layout = {"gpus": 4, "dataParallel": 4, "expertParallel": True}
    spec = write_spec(
        tmp_path,
        source=offline_model(tmp_path, CONFIG_8B | {"num_experts": 8}),
        engine={"kind": "mock"},
        pools={"prefill": layout | {"max": 2}, "decode": layout},
        simulated={"profile": linear_profile(tmp_path, 1.05), "tokenizer": str(write_tokenizer(tmp_path / "words"))},
    )
    with running(spec) as up:
        assert ranks_that_serve(up, 4) == {"prefill": {0, 1, 2, 3}, "decode": {0, 1, 2, 3}}
        with load(up.url, 4, 1200, 5) as outcomes:  # work for five ranks
            up.wait_for(lambda: len(up.workers("prefill")) > 1)
        assert errors(outcomes) == []
        assert float(re.search(r"prefill 1 → .*forecast load is (\S+) workers", up.output())[1]) < 2.5


@pytest.mark.cpu_engine
@pytest.mark.timeout(1200)
def test_each_pair_of_real_ranks_gives_the_same_answer(tmp_path):
    pools = {role: TWO_RANKS | {"max": 1} for role in ("prefill", "decode")}
    targets = {"ttft": "20s", "itl": "2s"}
    with running(write_spec(tmp_path, engine=QUICK_CPU, pools=pools, targets=targets, cache={"cpu": "256Mi"})) as up:
        answers, url = {}, up.telling_url

        def all_pairs_seen():
            # Several at once, or the router would always choose the rank that has the prompt cached.
            for answer in threads.map(lambda _: ask(url, "Which fruit is yellow and long? " * 8, 6), range(6)):
                route = answer.nvext["worker_id"]
                answers[route["prefill_dp_rank"], route["decode_dp_rank"]] = answer.text
            return len(answers) == 4

        with ThreadPoolExecutor(6) as threads:
            up.wait_for(all_pairs_seen, 90)
        assert len(set(answers.values())) == 1
