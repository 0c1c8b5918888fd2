"""Every field that the official SDKs can send does what the tables in the docs say, on the real engine."""

import json
import re
from pathlib import Path

import httpx
import openai
import pytest
from anthropic.types.message_create_params import MessageCreateParamsStreaming as MessagesRequest
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming as ChatRequest
from openai.types.completion_create_params import CompletionCreateParamsStreaming as CompletionRequest
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming as ResponsesRequest

from tests.support.differential import AGGREGATED, DISAGGREGATED

on_the_engine = pytest.mark.cpu_engine
pytestmark = pytest.mark.timeout(1200)


def treatments(heading):
    section = Path("docs/api.md").read_text().partition(f"## {heading}\n")[2].partition("\n## ")[0]
    rows = [line.split("|")[1:3] for line in section.splitlines() if line.startswith("| `")]
    return {field: treatment.strip() for fields, treatment in rows for field in re.findall(r"`(\w+)`", fields)}


CHAT, COMPLETION, RESPONSES, MESSAGES = "chat/completions", "completions", "responses", "messages"
TREATMENT = dict.fromkeys((CHAT, COMPLETION), treatments("Chat and completions"))
TREATMENT |= {RESPONSES: treatments("Responses"), MESSAGES: treatments("Messages")}
FIELDS = {
    CHAT: [*ChatRequest.__annotations__],
    COMPLETION: [*CompletionRequest.__annotations__],
    RESPONSES: [*ResponsesRequest.__annotations__],
    MESSAGES: [*dict.fromkeys([*MessagesRequest.__annotations__, *TREATMENT[MESSAGES]])],  # older SDKs have more
}

FUNCTION = {"name": "wave", "parameters": {"type": "object", "properties": {}, "additionalProperties": False}}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = '<tool_call>{"name": "wave", "arguments": {}}</tool_call>'
VALUES = {
    "user": "u",
    "metadata": {"team": "search"},
    "store": True,
    "service_tier": "flex",
    "prediction": {"type": "content", "content": "text"},
    "prompt_cache_key": "key",
    "best_of": 2,
    "echo": True,
    "functions": [FUNCTION],
    "function_call": "auto",
    "moderation": {"model": "any"},
    "verbosity": "low",
    "safety_identifier": "id",
    "prompt_cache_retention": "24h",
    "prompt_cache_options": {"mode": "implicit"},
    "logit_bias": {"5": 100},
    "suffix": "end",
    "audio": {"voice": "alloy", "format": "wav"},
    "modalities": ["text", "audio"],
    "web_search_options": {},
    "stream_options": {"include_obfuscation": False},
    "conversation": "conv_1",
    "previous_response_id": "resp_1",
    "background": True,
    "background_options": {"completion_window": "2h"},
    "storage_routing": {"region": "eu"},
    "prompt": {"id": "pmpt_1"},
    "include": ["message.output_text.logprobs"],
    "top_logprobs": 2,
    "truncation": "auto",
    "context_management": [{"type": "compaction"}],
    "max_tool_calls": 1,
    "image": {"size": "auto"},
    "access_programs": {"cyber": "standard"},
    "cache_control": {"type": "ephemeral"},
    "speed": "fast",
    "user_profile_id": "u",
    "workspace_id": "w",
    "container": "c",
    "diagnostics": {"previous_message_id": "msg_1"},
    "inference_geo": "eu",
}


class Route:
    def __init__(self, up, path):
        self.url, self.path, self.is_chat = f"{up.url}/v1/{path}", path, path == CHAT

    def post(self, **fields):
        given = {
            COMPLETION: {"prompt": "Hello", "max_tokens": 6},
            RESPONSES: {"input": "Hello", "max_output_tokens": 6},
        }.get(self.path, {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 6})
        return httpx.post(self.url, json={"model": DISAGGREGATED, "temperature": 0} | given | fields, timeout=60)

    def body(self, **fields):
        answer = self.post(**fields)
        assert answer.is_success, answer.text
        return answer.json()

    def choice(self, **fields):
        return self.body(**fields)["choices"][0]

    def text(self, **fields):
        if self.path in (RESPONSES, MESSAGES):
            body = self.body(**fields)
            return (body["output"][0] if self.path == RESPONSES else body)["content"][0]["text"]
        choice = self.choice(**fields)
        return choice["message"]["content"] if self.is_chat else choice["text"]

    def changes_with(self, **fields):
        return self.text(**fields) != self.text()

    def called(self, **fields):
        """How many tools it calls, in an answer of `responses` or `messages`."""
        body = self.body(**{"max_output_tokens" if self.path == RESPONSES else "max_tokens": 100}, **fields)
        return sum(part["type"] in ("function_call", "tool_use") for part in body.get("output") or body["content"])

    def calls(self, **fields):
        return self.choice(max_tokens=100, **fields)["message"].get("tool_calls") or []

    def repeats_itself(self, **fields):
        """A negative penalty rewards the tokens that it has used."""
        return self.text(max_tokens=30, **fields) != self.text(max_tokens=30)

    def stops_at_its_own_words(self, field="stop"):
        text = self.text()
        stop = re.findall("[a-z]{2}", text)[-1]
        return self.text(**{field: [stop]}) == text[: text.index(stop)]


PROOFS = {
    "model": lambda route: route.text(model=f"{DISAGGREGATED}-tuned") != route.text(),
    "messages": lambda route: route.text(messages=[{"role": "user", "content": "Other"}]) != route.text(),
    "prompt": lambda route: route.text(prompt="Other") != route.text(),
    "max_tokens": lambda route: route.body(max_tokens=3)["usage"]["completion_tokens"] == 3,
    "max_completion_tokens": lambda route: route.body(max_completion_tokens=3)["usage"]["completion_tokens"] == 3,
    "n": lambda route: len(route.body(n=3, temperature=1)["choices"]) == 3,
    "temperature": lambda route: route.text(temperature=2, seed=1) != route.text(),
    "top_p": lambda route: route.text(temperature=2, seed=1, top_p=1e-6) == route.text(),
    "seed": lambda route: len({route.text(temperature=2, seed=seed) for seed in (1, 1, 2)}) == 2,
    "stop": Route.stops_at_its_own_words,
    "frequency_penalty": lambda route: route.repeats_itself(frequency_penalty=-2),
    "presence_penalty": lambda route: route.repeats_itself(presence_penalty=-2),
    "logprobs": lambda route: route.choice(logprobs=route.is_chat or 1)["logprobs"],
    "top_logprobs": lambda route: (
        len(route.choice(logprobs=True, top_logprobs=3)["logprobs"]["content"][0]["top_logprobs"]) == 3
    ),
    "stream": lambda route: route.post(stream=True).text.count("data: {") > 1,
    "stream_options": lambda route: (
        '"total_tokens"' in route.post(stream=True, stream_options={"include_usage": True}).text
    ),
    "response_format": lambda route: (
        json.loads(route.text(max_tokens=20, response_format=schema_format({"enum": ["yes"]}))) == "yes"
    ),
    # So small a model calls nothing by itself.
    "tools": lambda route: len(route.calls(tools=TOOLS, guided_choice=[CALL + CALL])) == 2,
    "tool_choice": lambda route: route.calls(
        tools=TOOLS, tool_choice={"type": "function", "function": {"name": "wave"}}
    ),
    "parallel_tool_calls": lambda route: (
        len(route.calls(tools=TOOLS, guided_choice=[CALL + CALL], parallel_tool_calls=False)) == 1
    ),
    "reasoning_effort": lambda route: route.text(reasoning_effort="low") != route.text(reasoning_effort="high"),
}


# These have no seed, so a draw is told by the texts of several.
SAMPLING = {
    "model": PROOFS["model"],
    "temperature": lambda route: len({route.text(temperature=1) for _ in range(3)}) > 1,
    "top_p": lambda route: route.text(temperature=1, top_p=1e-6) == route.text(),
    "stream": PROOFS["stream"],
}
RESPONSES_TOOLS = [{"type": "function", **FUNCTION}]
MESSAGES_TOOLS = [{"name": "wave", "input_schema": FUNCTION["parameters"]}]
YES = {"type": "json_schema", "name": "answer", "schema": {"enum": ["yes"]}}
PROOFS_BY_PATH = {
    CHAT: PROOFS,
    COMPLETION: PROOFS,
    RESPONSES: SAMPLING
    | {
        "input": lambda route: route.changes_with(input="Other"),
        "instructions": lambda route: route.changes_with(instructions="Be brief."),
        "max_output_tokens": lambda route: route.body(max_output_tokens=3)["usage"]["output_tokens"] == 3,
        "tools": lambda route: route.changes_with(tools=RESPONSES_TOOLS),
        "tool_choice": lambda route: route.called(
            tools=RESPONSES_TOOLS, tool_choice={"type": "function", "name": "wave"}
        ),
        "parallel_tool_calls": lambda route: (
            route.called(tools=RESPONSES_TOOLS, tool_choice="required", parallel_tool_calls=False) == 1
        ),
        "text": lambda route: route.text(text={"format": YES}, max_output_tokens=20) == '"yes"',
        "reasoning": lambda route: route.changes_with(reasoning={"effort": "low"}),
    },
    MESSAGES: SAMPLING
    | {
        "messages": PROOFS["messages"],
        "system": lambda route: route.changes_with(system="Be brief."),
        "max_tokens": lambda route: route.body(max_tokens=3)["usage"]["output_tokens"] == 3,
        "stop_sequences": lambda route: route.stops_at_its_own_words("stop_sequences"),
        "top_k": lambda route: route.text(temperature=1, top_k=1) == route.text(),
        "tools": lambda route: route.changes_with(tools=MESSAGES_TOOLS),
        "tool_choice": lambda route: route.called(tools=MESSAGES_TOOLS, tool_choice={"type": "tool", "name": "wave"}),
        "thinking": lambda route: (
            route.text(thinking={"type": "enabled", "budget_tokens": 1024}) != route.text(thinking={"type": "disabled"})
        ),
        "output_config": lambda route: route.text(output_config={"format": YES}, max_tokens=20) == '"yes"',
    },
}


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


@pytest.mark.parametrize("path", FIELDS)
def test_someone_has_decided_about_every_field_of_the_sdk(path):
    assert [field for field in FIELDS[path] if field not in TREATMENT[path]] == []


@on_the_engine
@pytest.mark.parametrize(("path", "field"), [(path, field) for path in FIELDS for field in FIELDS[path]])
def test_a_field_is_honoured_harmless_or_refused_by_name(up, path, field):
    route, treatment = Route(up, path), TREATMENT[path][field]
    if treatment == "honoured":
        assert PROOFS_BY_PATH[path][field](route)
    elif treatment == "harmless":
        assert not route.changes_with(**{field: VALUES[field]})
    else:
        answer = route.post(**{field: VALUES[field]})
        assert answer.status_code == 400 and f"`{field}`" in answer.json()["error"]["message"]


@on_the_engine
@pytest.mark.parametrize("path", FIELDS)
def test_an_unknown_field_is_refused_by_name_and_an_empty_list_asks_for_nothing(up, path):
    route = Route(up, path)
    answer = route.post(flavour="mint")
    assert answer.status_code == 400 and "`flavour`" in answer.json()["error"]["message"]
    empty = {CHAT: ("stop", "tools", "functions"), COMPLETION: ("stop",), RESPONSES: ("tools", "include")}
    assert not route.changes_with(**{name: [] for name in empty.get(path, ("tools", "stop_sequences"))})


@on_the_engine
@pytest.mark.parametrize("stream", [False, True])
def test_the_logprobs_of_characters_that_span_tokens_spell_the_answer(up, stream):
    client, text = openai.OpenAI(base_url=f"{up.url}/v1", api_key="unused"), "añ🙂龘!"
    common = {"model": DISAGGREGATED, "temperature": 0, "max_tokens": 30, "stream": stream}
    common["extra_body"] = {"guided_choice": [text]}

    def logprobs_in(answer):
        choices = [choice for event in (answer if stream else [answer]) for choice in event.choices]
        return [choice.logprobs for choice in choices if choice.logprobs]

    question = [{"role": "user", "content": "Hello"}]
    chat = logprobs_in(client.chat.completions.create(messages=question, logprobs=True, top_logprobs=2, **common))
    *places, _ = [place for logprobs in chat for place in logprobs.content]
    assert b"".join(bytes(place.bytes) for place in places).decode() == text
    assert not any("\ufffd" in entry.token for place in places for entry in (place, *place.top_logprobs))

    completion = logprobs_in(client.completions.create(prompt="Hello", logprobs=1, **common))
    tokens, offsets = ([it for one in completion for it in getattr(one, key)] for key in ("tokens", "text_offset"))
    pieces = [bytes.fromhex(t[6:].replace("\\x", "")) if t.startswith("bytes:") else t.encode() for t in tokens]
    assert b"".join(pieces).decode() == text
    assert offsets == [len(b"".join(pieces[:index]).decode(errors="replace")) for index in range(len(pieces))]


@on_the_engine
@pytest.mark.parametrize("model", [DISAGGREGATED, AGGREGATED, f"{DISAGGREGATED}-tuned"])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": [{"role": "user", "content": "word " * 5000}]}, "maximum context length is 384 tokens"),
        ({"max_tokens": 380}, "max_tokens is 380"),
        ({"response_format": schema_format({"items": {"type": "array", "uniqueItems": True}})}, "uniqueItems"),
        ({"extra_body": {"guided_regex": "("}}, "regex"),
    ],
)
def test_an_error_has_its_cause_in_openais_shape(up, model, stream, fields, cause):
    client = openai.OpenAI(base_url=f"{up.url}/v1", api_key="unused")
    with pytest.raises(openai.BadRequestError) as refused:
        client.chat.completions.create(
            **{"model": model, "messages": [{"role": "user", "content": "Hello"}], "stream": stream} | fields
        )
    error = refused.value.response.json()["error"]
    assert cause in error["message"] and (error["type"], error["param"]) == ("invalid_request_error", None)
