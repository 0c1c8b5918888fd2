"""A seeded mix of request shapes, and the comparison of split pools' answers with an aggregated worker's."""

import json
from collections import defaultdict
from dataclasses import dataclass

import httpx

from orchestrator.traffic.pictures import image_part, picture

DISAGGREGATED, AGGREGATED = "m", "whole"
_WORDS = "apple tiger river stone cloud green table night paper music horse water seven north".split()  # noqa: SIM905
_TOLERANCE = 2e-3  # in log-probability; float32 sums depend on the batch. Wrong KV moves them by 0.1 and more.


@dataclass(frozen=True)
class Shape:
    path: str
    body: dict
    adapter: str = ""
    cancel_after_s: float | None = None

    def ask(self, url, model):
        """Each choice's tokens, with their log-probabilities. None if it hangs up first."""
        body = self.body | {"model": model + self.adapter}
        try:
            answer = httpx.post(f"{url}/v1/{self.path}", json=body, timeout=self.cancel_after_s or 300)
        except httpx.TimeoutException:
            assert self.cancel_after_s
            return None
        assert answer.is_success, answer.text
        lines = [line[5:] for line in answer.text.splitlines() if line.startswith("data: {")] or [answer.text]
        choices = defaultdict(list)
        for event in map(json.loads, lines):
            assert "error" not in event, event
            for choice in event["choices"]:
                choices[choice["index"]] += _tokens(choice.get("logprobs") or {})
        return [choices[index] for index in range(len(choices))]


def _tokens(logprobs):
    if "tokens" in logprobs:
        return list(zip(logprobs["tokens"], logprobs["token_logprobs"], strict=True))
    return [(place["token"], place["logprob"]) for place in logprobs.get("content") or ()]


def words(rng, least=70, most=150):
    return " ".join(rng.choices(_WORDS, k=rng.randint(least, most)))


def shape(rng, *, choices=1, prompts=0, images=0, tokens=4, adapter="", cancel_after_s=None, **more):
    """With `prompts`, a completion of that many. Each choice is the greedy one, which `top_k` allows for several."""
    body = {"max_tokens": tokens, "ignore_eos": True, "n": choices, "temperature": 1, "top_k": 1} | more
    body["stream"] = rng.random() < 0.5
    if prompts:
        return Shape("completions", body | {"prompt": [words(rng) for _ in range(prompts)], "logprobs": 1}, adapter)
    parts = [image_part(picture(rng.getrandbits(32), side=168)) for _ in range(images)]
    messages = [{"role": "user", "content": [*parts, {"type": "text", "text": words(rng, 40, 100)}]}]
    return Shape("chat/completions", body | {"messages": messages, "logprobs": True}, adapter, cancel_after_s)


def mix(rng, rounds):
    """Every kind in each round. The long answers outgrow decode's blocks, and are preempted."""
    kinds = [
        {},
        {"choices": 12, "prompts": 1},
        {"choices": 3, "images": 1},
        {"choices": 2, "prompts": 3},
        {"choices": 3, "adapter": "-tuned"},
        {"images": 2, "tokens": 120},
        {"images": 1, "tokens": 150, "mm_processor_kwargs": {"max_pixels": 112 * 112}},
        {"images": 1, "tokens": 150, "adapter": "-tuned"},
        {"prompts": 1, "tokens": 150},
        {"tokens": 150, "cancel_after_s": 0.05},
        {"tokens": 150, "choices": 4, "cancel_after_s": 0.5},
    ]
    return [shape(rng, **kind) for _ in range(rounds) for kind in rng.sample(kinds, len(kinds))]


def differences(url, shapes, answers):
    """Asks the aggregated worker for each, alone."""
    found = []
    for number, (one, answer) in enumerate(zip(shapes, answers, strict=True)):
        if one.cancel_after_s:
            continue
        for choice, (given, expected) in enumerate(zip(answer, one.ask(url, AGGREGATED), strict=True)):
            assert len(expected) == one.body["max_tokens"]
            if (place := _first_difference(given, expected)) is not None:
                found.append(f"request {number}, choice {choice}, token {place}: {given[place]} for {expected[place]}")
    return found


def _first_difference(given, expected):
    for place, ((token, logprob), (right_token, right_logprob)) in enumerate(zip(given, expected, strict=True)):
        if abs(logprob - right_logprob) > _TOLERANCE:
            return place
        if token != right_token:  # a tie, after which they have no reason to agree
            break
    return None
