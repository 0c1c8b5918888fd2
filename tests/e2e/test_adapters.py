"""Adapters, separate caches, tools and the journeys example, on the real CPU engine behind the gateway."""

import json
import subprocess
import sys
from pathlib import Path

import anthropic
import jsonschema
import openai
import pytest

from orchestrator.shared.prometheus import PROMPT_TOKENS
from tests.support.adapters import make_adapter
from tests.support.client import ask, fresh_prompt, metric
from tests.support.deployment import running, trimtab
from tests.support.specs import write_spec

pytestmark = [pytest.mark.cpu_engine, pytest.mark.timeout(1200)]
EXAMPLE = Path("examples/journeys")
# The model's own layout, which leaves tools out.
TEMPLATE_WITH_TOOLS = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n{% if thinks %}<think>{% endif %}"
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("adapters")


@pytest.fixture(scope="module")
def up(folder):
    make_adapter(folder / "lora")
    (folder / "keys").write_text("alice: {keys: [alice-key]}\nbob: {keys: [bobby-key]}\n")
    (folder / "chat.jinja").write_text(TEMPLATE_WITH_TOOLS)
    spec = write_spec(
        folder,
        {"gateway": {"keysFile": "keys"}},
        engine={"kind": "cpu", "maxModelLen": 640, "kvCacheSize": "24Mi"},
        targets={"ttft": "60s", "itl": "2s"},
        pools={"prefill": {"max": 1}},
        cache={"cpu": "256Mi", "disk": {"size": "1Gi", "path": "kv"}},
        adapters={"tuned": "./lora"},
        batch={},
        chatTemplate="chat.jinja",
        toolCallParser="hermes",
        reasoningParser="basic",
    )
    with running(spec) as deployment:
        deployment.pin(decode=1)
        yield deployment


def answer(up, prompt, model="m", key="alice-key", **options):
    headers = {"Authorization": f"Bearer {key}"} | options.pop("headers", {})
    seen = ask(up.url, prompt, 6, model=model, headers=headers, **options)
    return seen.text, (seen.usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0


def test_an_adapter_never_gets_the_base_models_kv(up):
    prompt = fresh_prompt(70)
    base, _ = answer(up, prompt)
    up.wait_for(lambda: metric(up.port_url("prefill-0", "cache_stats"), "lmcache_mp_l2_usage_bytes"))
    tuned, cached = answer(up, prompt, "tuned")
    assert tuned != base and cached == 0
    assert answer(up, prompt, "tuned")[1] >= 64 and answer(up, prompt)[0] == base


def test_one_key_never_hits_anothers_cache_and_a_purge_empties_the_disk(up, folder):
    prompt = fresh_prompt(70)
    answer(up, prompt)
    assert answer(up, prompt)[1] >= 64
    posing = {"headers": {"x-tenant-id": "alice", "x-trimtab-client": "alice"}, "nvext": {"cache_salt": "alice"}}
    assert answer(up, prompt, key="bobby-key", **posing)[1] == 0
    files = set(folder.glob("kv/*/*/kv/*"))
    assert files and trimtab("purge", "--controller", up.controller).returncode == 0
    assert not any(file.exists() for file in files) and answer(up, fresh_prompt(70))[0]


def test_the_journeys_example_gives_valid_journeys_with_its_instruction_cached(up, folder):
    logs = b"".join((EXAMPLE / "logs.jsonl").read_bytes().splitlines(keepends=True)[:6])
    with (folder / "in.jsonl").open("w") as rows:
        subprocess.run([sys.executable, "-m", "examples.journeys.requests", "m"], input=logs, stdout=rows, check=True)
    files = ("--input", folder / "in.jsonl", "--output", folder / "out.jsonl", "--schema", EXAMPLE / "schema.json")
    run = trimtab("batch", up.url, *files, env={"OPENAI_API_KEY": "alice-key"}, timeout_s=900)
    assert run.returncode == 0, run.stderr
    bodies = [json.loads(line)["response"]["body"] for line in (folder / "out.jsonl").read_text().splitlines()]
    for body in bodies:
        jsonschema.validate(
            json.loads(body["choices"][0]["message"]["content"]), json.loads((EXAMPLE / "schema.json").read_text())
        )
    assert (
        len(bodies) == 6 and sum(body["usage"]["prompt_tokens_details"]["cached_tokens"] >= 192 for body in bodies) >= 4
    )


def test_the_specs_template_shows_the_tools_and_its_parser_finds_the_call(up):
    client = openai.OpenAI(base_url=f"{up.url}/v1", api_key="alice-key")
    question = {"model": "m", "messages": [{"role": "user", "content": "Is it warm in Oslo?"}]}
    city = {"type": "object", "properties": {"city": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": city}}]
    # So small a model calls nothing by itself.
    words = '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'
    reply = client.chat.completions.create(**question, tools=tools, extra_body={"guided_choice": [words]})
    (call,) = reply.choices[0].message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Oslo"})
    without_tools = client.chat.completions.create(**question, max_tokens=1)
    assert reply.usage.prompt_tokens > without_tools.usage.prompt_tokens + 30


def test_the_reasoning_parser_parts_thoughts_from_the_answer_and_anthropics_sdk_gets_openais_words(up):
    ours = openai.OpenAI(base_url=f"{up.url}/v1", api_key="alice-key")
    question = {"model": "m", "messages": [{"role": "user", "content": "Name a colour."}], "max_tokens": 20}
    thinking = {"chat_template_kwargs": {"thinks": True}, "guided_choice": ["Hm.</think>Red"]}
    thought = ours.chat.completions.create(**question, extra_body=thinking)
    assert (thought.choices[0].message.reasoning_content, thought.choices[0].message.content) == ("Hm.", "Red")
    theirs = anthropic.Anthropic(base_url=up.url, api_key="alice-key").messages.create(
        **question, extra_body={"temperature": 0}
    )
    assert theirs.content[0].text == ours.chat.completions.create(**question, temperature=0).choices[0].message.content


def test_verify_passes_every_check_that_the_spec_allows(up):
    verdicts = up.verify()
    assert verdicts.pop("shared tier") == "not checked" and set(verdicts.values()) == {"pass"}


def test_a_worker_that_is_added_later_has_the_adapter(up):
    expected, base = (answer(up, "Name a colour.", model)[0] for model in ("tuned", "m"))
    up.pin(decode=2)
    up.wait_for(lambda: len(up.workers("decode")) == 2, 400)

    def the_new_worker_has_answered():
        assert answer(up, "Name a colour.", "tuned")[0] == expected != base
        return metric(up.port_url("decode-1"), PROMPT_TOKENS)

    up.wait_for(the_new_worker_has_answered, 180)
