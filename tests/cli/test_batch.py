import asyncio
import hashlib
import json
import resource
import subprocess
from collections import Counter
from functools import partial

import pytest
from aiohttp import web

from orchestrator.errors import InputError
from orchestrator.traffic.batch.rows import Row, read_rows
from orchestrator.traffic.batch.schema import AnswerSchema
from tests.support.deployment import TRIMTAB, trimtab
from tests.support.fake_server import serving, stream
from tests.support.jobs import batch_arguments, batch_job, ids_in, row, write_rows
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow


def completion(text, finish="stop"):
    return web.json_response({"id": "c", "choices": [{"message": {"content": text}, "finish_reason": finish}]})


async def prompt_of(request):
    return (await request.json())["messages"][0]["content"]


async def echo(request):
    await asyncio.sleep(0.02)
    return completion(await prompt_of(request))


def test_killed_mid_write_again_and_again_it_ends_with_each_row_once(tmp_path):
    ids, output = write_rows(tmp_path, 600), tmp_path / "out.jsonl"
    with serving(echo) as url:
        for lines in (20, 150):
            with batch_job(url, tmp_path) as job:
                wait_for(lambda lines=lines: output.exists() and output.read_bytes().count(b"\n") > lines, pause_s=0.01)
                job.kill()
            output.write_bytes(output.read_bytes()[:-15])
        assert trimtab(*batch_arguments(url, tmp_path)).returncode == 0
    assert ids_in(output) == ids
    results = map(json.loads, output.read_text().splitlines())
    assert all(r["response"]["body"]["choices"][0]["message"]["content"] == r["custom_id"] for r in results)


def test_passing_faults_are_retried_and_lasting_ones_reported_and_retried_next_time(tmp_path):
    ids, tries = write_rows(tmp_path, 5), Counter()

    async def answer(request):
        tries[prompt := await prompt_of(request)] += 1
        if tries[prompt] > 1 or prompt == ids[4]:
            return await stream(request)
        return (
            await stream(request, finish=None)
            if prompt == ids[3]
            else web.Response(status=(429, 503, 400)[ids.index(prompt)])
        )

    with serving(answer) as url:
        first = trimtab(*batch_arguments(url, tmp_path, "--itl=10s"))
        assert first.returncode == 1 and "1 rows failed" in first.stderr
        assert json.loads((tmp_path / "out.errors.jsonl").read_text())["error"]["code"] == "http_400"
        assert trimtab(*batch_arguments(url, tmp_path, "--itl=10s")).returncode == 0
    assert ids_in(tmp_path / "out.jsonl") == ids and not (tmp_path / "out.errors.jsonl").exists()


def test_answers_are_unwrapped_or_retried_and_reported(tmp_path):
    answers = ['```json\n{"n": 1}\n```', 'Here: {"n": 1} Enjoy!', '{"n": "one"}', '{"inner": {"n": 1}, ', '{"n": 1}']
    ids, tries = write_rows(tmp_path, len(answers)), Counter()
    (tmp_path / "schema").write_text(json.dumps({"properties": {"n": {"type": "integer"}}, "required": ["n"]}))

    async def answer(request):
        assert (await request.json())["response_format"]["json_schema"]["schema"]["required"] == ["n"]
        tries[index := ids.index(await prompt_of(request))] += 1
        return completion(answers[index], "length" if index == 4 else "stop")

    with serving(answer) as url:
        assert trimtab(*batch_arguments(url, tmp_path, "--schema", tmp_path / "schema")).returncode == 1
    good = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert [result["response"]["body"]["choices"][0]["message"]["content"] for result in good] == ['{"n": 1}'] * 2
    assert ids_in(tmp_path / "out.errors.jsonl") == ids[2:] and tries == {0: 1, 1: 1, 2: 3, 3: 3, 4: 3}


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("{oops\n", "in.jsonl:4: each line"),
        (row("row-00001"), "in.jsonl:4: the custom_id 'row-00001'"),
        (row("new"), "input has changed"),
        (row("new", user=json.loads("[" * 64 + "]" * 64)), "in.jsonl:4: a row may be nested at most 64 deep"),
    ],
    ids=["bad JSON", "duplicate", "changed", "deep"],
)
def test_a_bad_input_is_refused_and_the_output_kept(tmp_path, more, message):
    ids, rows = write_rows(tmp_path, 3), tmp_path / "in.jsonl"
    with serving(echo) as url:
        trimtab(*batch_arguments(url, tmp_path))
        rows.write_bytes(b"\xef\xbb\xbf" + rows.read_bytes().replace(b"\n", b"\r\n"))
        assert trimtab(*batch_arguments(url, tmp_path)).returncode == 0
        rows.write_bytes(rows.read_bytes() + more.encode())
        run = trimtab(*batch_arguments(url, tmp_path))
    assert run.returncode == 2 and message in run.stderr and ids_in(tmp_path / "out.jsonl") == ids


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"items":' * 100_000, "nested at most 64 deep"),
        (" " * 1_000_001, "at most 1,000,000 characters"),
        ('{"type": "text"}', "is no JSON schema"),
    ],
    ids=["deep", "long", "wrong"],
)
def test_a_bad_schema_is_refused(tmp_path, text, message):
    (tmp_path / "schema").write_text(text)
    with pytest.raises(InputError, match=message):
        AnswerSchema(tmp_path / "schema")


def test_a_row_reads_the_same_however_it_was_typed(tmp_path):
    (tmp_path / "in").write_text(
        '\r\n{"Custom_ID": "a", "Method": "post ", "URL": "Embeddings/", "Body": {"Input": 1}}\r\n'
    )
    assert list(read_rows(tmp_path / "in", hashlib.sha256())) == [(2, Row("a", {"Input": 1}, "POST", "/v1/embeddings"))]


def test_a_full_disk_loses_nothing(tmp_path):
    ids, no_room = write_rows(tmp_path, 50), partial(resource.setrlimit, resource.RLIMIT_FSIZE, (3000, 3000))
    with serving(echo) as url:
        run = subprocess.run(
            [*TRIMTAB, *batch_arguments(url, tmp_path)], preexec_fn=no_room, capture_output=True, text=True
        )
        assert run.returncode == 1 and "Make room" in run.stderr and 0 < len(ids_in(tmp_path / "out.jsonl")) < 50
        assert trimtab(*batch_arguments(url, tmp_path)).returncode == 0
    assert ids_in(tmp_path / "out.jsonl") == ids


def test_a_second_job_on_one_output_is_refused(tmp_path):
    async def never(_):
        await asyncio.Event().wait()

    write_rows(tmp_path, 3)
    with serving(never) as url, batch_job(url, tmp_path):
        wait_for((tmp_path / "out.jsonl.job").exists)
        assert "Another job is writing" in trimtab(*batch_arguments(url, tmp_path)).stderr


def test_a_wrong_key_stops_the_job_early(tmp_path):
    async def refuse(_):
        return web.Response(status=401, text="wrong key")

    write_rows(tmp_path, 500)
    with serving(refuse) as url:
        assert "wrong key" in trimtab(*batch_arguments(url, tmp_path)).stderr
    assert len(ids_in(tmp_path / "out.errors.jsonl")) < 20


@pytest.mark.parametrize("more", [{}, {"tools": []}], ids=["streamed", "probed"])
def test_a_job_backs_off_when_tokens_come_slower_than_the_live_target(tmp_path, more):
    async def slowly(request):
        return await (stream(request, pause_s=0.03) if (await request.json()).get("stream") else echo(request))

    write_rows(tmp_path, 40, **more)
    with serving(slowly) as url:
        assert json.loads(trimtab(*batch_arguments(url, tmp_path, "--itl=10ms", "--json")).stdout)["concurrency"] < 4
