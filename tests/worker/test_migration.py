"""A request that moves, between two stand-ins for an engine."""

import pytest

from orchestrator.worker.migration import Attempt, CannotResume

PROMPT, ANSWER = [1, 2, 3], [10, 11, 12, 13, 14]


def request(max_tokens=5, min_tokens=None, **sampling):
    limits = {"max_tokens": max_tokens, "min_tokens": min_tokens}
    return {"token_ids": PROMPT, "sampling_options": sampling, "stop_conditions": limits}


def attempt(request, defaults=None):
    return Attempt(request, "id", defaults or {}, 100)


def moved(original, sent=2):
    """As Dynamo's frontend resends it."""
    link = attempt(original).passed_on({"token_ids": ANSWER[:1]})["worker_trace_link"]
    limits = {name: value and max(value - sent, 0) for name, value in original["stop_conditions"].items()}
    return original | {"token_ids": PROMPT + ANSWER[:sent], "stop_conditions": limits, "migration_link": link}


def chunk(tokens, **more):
    return {"token_ids": tokens, "log_probs": [-token for token in tokens], **more}


@pytest.mark.parametrize("sampling", [{"seed": 0}, {"frequency_penalty": 1.0}, {"presence_penalty": -1.0, "seed": 4}])
def test_an_answer_that_depends_on_its_beginning_is_run_again_as_it_first_was(sampling):
    original = request(min_tokens=1, **sampling)
    second = attempt(moved(original))
    assert {key: second.request[key] for key in original} == attempt(original).request
    assert second.request["sampling_options"]["seed"] is not None
    assert second.passed_on(chunk(ANSWER[:1])) is None
    rest = second.passed_on(chunk(ANSWER[1:4]))
    assert (rest["token_ids"], rest["log_probs"]) == ([12, 13], [-12, -13])
    assert rest["worker_trace_link"] == moved(original)["migration_link"]  # for a second move


@pytest.mark.parametrize("repeat", [chunk([10, 99, 12]), chunk([10], finish_reason="stop")])
def test_a_worker_that_does_not_repeat_the_answer_so_far_gives_an_error(repeat):
    with pytest.raises(CannotResume):
        attempt(moved(request(seed=1))).passed_on(repeat)


@pytest.mark.parametrize("sampling", [{}, {"seed": 1, "temperature": 0}, {"frequency_penalty": 0.0}])
def test_any_other_answer_goes_on_and_is_not_counted_as_prompt(sampling):
    second = attempt(moved(request(**sampling)))
    assert (second.request["token_ids"], second.request["sampling_options"]) == ([1, 2, 3, 10, 11], sampling)
    usage = {
        "prompt_tokens": 5,
        "completion_tokens": 1,
        "total_tokens": 6,
        "prompt_tokens_details": {"cached_tokens": 4},
    }
    assert second.passed_on(chunk([12], completion_usage=usage))["completion_usage"] == {
        "prompt_tokens": 3,
        "completion_tokens": 3,
        "total_tokens": 6,
        "prompt_tokens_details": {"cached_tokens": 3},
    }


def test_the_models_own_settings_count_as_the_requests():
    resent = moved(request(max_tokens=None))
    assert attempt(resent, {"max_tokens": 20}).request["stop_conditions"]["max_tokens"] == 18
    assert attempt(resent, {"presence_penalty": 1.5}).request["token_ids"] == PROMPT


def test_an_answer_does_not_go_on_about_another_image():
    red, blue = ({"multi_modal_data": {"image_url": [{"Url": f"data:{colour}"}]}} for colour in ("red", "blue"))
    assert attempt(moved(request() | red)).request["token_ids"][-1] == 11
    with pytest.raises(CannotResume, match="image has changed"):
        attempt(moved(request() | red) | blue)
