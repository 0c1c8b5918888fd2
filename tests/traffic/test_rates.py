import random
from collections import defaultdict

import pytest

from orchestrator.traffic.rates import at_rate
from orchestrator.traffic.request import Request
from orchestrator.traffic.trace import shared_tokens

THINKING_S, SYSTEM_PROMPT = 20, 0


def conversations(count=200):
    rng, turns = random.Random(0), []
    for user in range(count):
        begins_s, ids = rng.uniform(0, 600) * bool(user), [SYSTEM_PROMPT]
        for turn in range(rng.randint(1, 6)):
            ids.append(1 + 10 * user + turn)
            turns.append(Request(begins_s + THINKING_S * turn, 512 * len(ids), 50, tuple(ids)))
    return sorted(turns)


def shared_share(requests):
    return sum(shared_tokens(requests)) / sum(request.input_tokens for request in requests)


@pytest.mark.parametrize("factor", [0.5, 1.1, 2, 3.5])
def test_conversations_get_more_users_who_type_no_faster(factor):
    scaled = at_rate(usual := conversations(), factor)
    assert len(scaled) == pytest.approx(factor * len(usual), abs=6)
    assert scaled[0].due_s == 0 and scaled[-1].due_s == pytest.approx(usual[-1].due_s, rel=0.05)
    by_user = defaultdict(list)
    for request in scaled:
        by_user[request.block_ids[1]].append(request.due_s)
    for times_s in by_user.values():
        assert times_s == pytest.approx([times_s[0] + THINKING_S * turn for turn in range(len(times_s))])
    assert {request.block_ids[0] for request in scaled} == {SYSTEM_PROMPT}
    assert shared_share(scaled) == pytest.approx(shared_share(usual), abs=0.02)


def test_requests_that_share_only_a_system_prompt_are_played_faster():
    requests = [Request(second, 1024, 5, (SYSTEM_PROMPT, 1 + second)) for second in range(50)]
    assert [request.due_s for request in at_rate(requests, 2)] == [second / 2 for second in range(50)]
