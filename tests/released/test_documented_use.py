"""A program that follows the docs of 85fb62e keeps working. `85fb62e/interface.json` lists what those docs offered."""

import json
from pathlib import Path

import numpy as np
import pytest

from orchestrator.client import embedding_part, session_headers
from orchestrator.control.api.client import ControlClient
from orchestrator.scaling.policy import Policy, Tuning
from orchestrator.spec.load import load_spec
from orchestrator.traffic.pictures import COLOURS, QUESTION, picture
from orchestrator.traffic.trace import read_trace
from tests.support.fleet import Fleet
from tests.support.interface import interface

RELEASED = json.loads(Path(__file__).with_name("85fb62e").joinpath("interface.json").read_text())


@pytest.mark.parametrize("kind", RELEASED)
def test_every_flag_key_field_and_metric_is_still_there(kind):
    assert RELEASED[kind] and sorted(set(RELEASED[kind]) - set(interface()[kind])) == []


def test_the_python_names_that_the_docs_show_work_as_shown():
    messages = [{"role": "user", "content": [embedding_part(np.ones((1, 4), np.float32))]}]
    assert messages[0]["content"][0]["image_url"]["url"].startswith("data:application/x-embedding;base64,")
    assert session_headers(messages) == session_headers(messages) != {}
    assert load_spec(Path("tests/released/7661e17/spec-mock.yaml")).spec.models
    assert read_trace(Path("tests/released/7661e17/trace.csv")).requests[0].input_tokens
    assert COLOURS and QUESTION and callable(picture) and ControlClient("127.0.0.1:9000").call
    fleet = Fleet()
    fleet.policy = Policy(fleet.goal, Tuning())
    assert min(fleet.run(120, rate=20)[-1]) > 1
