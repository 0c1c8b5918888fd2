import asyncio
import hashlib
import json
import os
import resource
import socket
import subprocess
from collections import Counter
from functools import partial

import pytest
from aiohttp import web

from orchestrator.batch.rows import Row, read_rows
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


@pytest.mark.parametrize("body", [{"error": {"message": "busy"}}, {}, {"choices": [{"finish_reason": "error"}]}])
def test_a_200_without_an_answer_is_a_failed_row(tmp_path, body):
    async def answer(_):
        return web.json_response(body)

    write_rows(tmp_path, 1)
    with serving(answer) as url:
        assert trimtab(*batch_arguments(url, tmp_path)).returncode == 1
    assert json.loads((tmp_path / "out.errors.jsonl").read_text())["response"]["body"] == body


def during_a_job(folder, meddle):
    """Runs one twice. It is meddled with when the twentieth row is asked for."""
    ids, asked = write_rows(folder, 60), []

    async def answer(request):
        asked.append(await prompt_of(request))
        if len(asked) == 20:
            meddle()
        return await echo(request)

    with serving(answer) as url:
        return ids, trimtab(*batch_arguments(url, folder)), trimtab(*batch_arguments(url, folder)), asked


@pytest.mark.parametrize("how", ["replaced", "rewritten", "deleted"])
def test_an_editor_that_saves_the_output_loses_no_row(tmp_path, how):
    def save():
        first = (output := tmp_path / "out.jsonl").read_text().splitlines()[0]
        if how != "rewritten":
            output.unlink()
        if how != "deleted":
            output.write_text(first)

    ids, first, second, asked = during_a_job(tmp_path, save)
    assert first.returncode == 1 and "Another program changed" in first.stderr
    assert second.returncode == 0 and ids_in(tmp_path / "out.jsonl") == ids
    assert how == "rewritten" or asked.count(ids[2]) == 1


def test_a_touched_input_is_the_same_input(tmp_path):
    ids, first, _, asked = during_a_job(tmp_path, lambda: os.utime(tmp_path / "in.jsonl", (1, 1)))
    assert first.returncode == 0 and sorted(asked) == ids


@pytest.mark.parametrize("old", ["00001", "00059"])
def test_a_changed_input_is_noticed_wherever_the_change_is(tmp_path, old):
    rows = tmp_path / "in.jsonl"
    _, first, _, _ = during_a_job(tmp_path, lambda: rows.write_text(rows.read_text().replace(old, "other")))
    assert first.returncode == 1 and "was changed" in first.stderr


@pytest.mark.parametrize("has_good_rows", [False, True])
def test_what_is_not_served_is_not_sent_again_and_again(tmp_path, has_good_rows):
    asked = Counter()

    async def answer(request):
        is_served = (await request.json())["model"] == "m" and "chat" in request.path
        asked[is_served] += 1
        return await echo(request) if is_served else web.Response(status=404, text="no such thing")

    good = "".join(row(f"good-{n}") for n in range(5)) + row("route").replace("chat/completions", "embeddings")
    (tmp_path / "in.jsonl").write_text(good * has_good_rows + "".join(row(f"bad-{n}", model="n") for n in range(300)))
    with serving(answer) as url:
        run = trimtab(*batch_arguments(url, tmp_path))
    assert run.returncode == 1 and asked[False] < 30 and asked[True] == 5 * has_good_rows
    assert ("301 rows failed" if has_good_rows else "the model 'n' is not served") in run.stderr


def test_a_server_that_is_down_is_told_of(tmp_path):
    write_rows(tmp_path, 3)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        command = [*TRIMTAB, *batch_arguments(f"127.0.0.1:{closed.getsockname()[1]}", tmp_path)]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as job:
            lines = [job.stderr.readline(), job.stderr.readline()]
            job.terminate()
    assert "does not answer, and is tried again" in lines[1]
