import json

import pytest

from orchestrator.errors import InputError
from orchestrator.traffic.trace import read_trace

AZURE = "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 23:59:59.5000000,4808,10\n2023-11-17 00:00:01,31,8\n"
EXPECTED = [(0, 4808, 10), (1.5, 31, 8)]


def read(folder, text, **options):
    (folder / "trace").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_trace(folder / "trace", **options)


def row(timestamp=0, input_length=9, output_length=9, **more):
    return (
        json.dumps({"timestamp": timestamp, "input_length": input_length, "output_length": output_length, **more})
        + "\n"
    )


@pytest.mark.parametrize(
    "text",
    [
        AZURE,
        "\ufeff" + AZURE.replace("\n", "\r\n"),
        "Requests of November\n\n" + AZURE.lower().replace(",", ";") + ";;\n",
        AZURE.replace(",", "\t").replace("4808", "4,808"),
        AZURE.replace("2023-11-16", "11/16/2023").replace("2023-11-17 00:00:01", "11/17/2023 12:00:01 AM"),
        AZURE.replace("2023-11-16", "12/11/2023").replace("2023-11-17", "13/11/2023"),
        AZURE.replace("2023-11-17 00:00:01", "2023-11-17T01:00:01+01:00"),
        "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n5,x,4808,10,4818,\n6.5,x,31,8,39,\n",
        "Timestamp;Request tokens;Response tokens\n5;4808;10\n6,5;31;8\n",
        'A 12" log\nTimestamp,Note,Request tokens,Response tokens\n5,"two\nlines",4808,10\n6.5,,31,8\n',
        row(1000, 4808, 10) + "\n" + row("2500", 31.0, 8),
        "# Monday\r\n" + row(1000, 4808, 10).upper() + row(2500, 31, 8),
    ],
)
def test_every_format_reads_the_same_however_it_was_saved(tmp_path, text):
    assert [request[:3] for request in read(tmp_path, text).requests] == EXPECTED


def test_unsorted_and_empty_rows_are_handled_and_counted(tmp_path):
    trace = read(tmp_path, row(4000, hash_ids=[7]) + row(2000) + row(3000, output_length=0), rate_scale=2)
    assert [request[:4] for request in trace.requests] == [(0, 9, 9, ()), (1, 9, 9, (7,))]
    assert trace.irregular == {"empty": 1, "unsorted": 1}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "0 requests"),
        (AZURE.splitlines()[0], "0 requests"),
        (row() + "\n{oops\n", "trace:3: each line must be one JSON object"),
        (row() + row(input_length=-1), "trace:2: input_length is -1"),
        (row(timestamp="NaN"), "trace:1: timestamp is 'NaN'"),
        (row(output_length=None), "trace:1: output_length is missing"),
        (row(hash_ids=["a"]), "trace:1: hash_ids"),
        (row() + row(timestamp=1.7e12), "spans 19,676 days"),
        (AZURE + "2023-11-17 00:00:02,many,8\n", "trace:4: ContextTokens is 'many'"),
        (AZURE + "2023-11-17 00:00:02,1,200,8\n", "trace:4: this row has 4 cells"),
        (AZURE + '"2023-11-17 00:00:02,1,8\n2023-11-17 00:00:03,1,8\n', "trace:4: a quotation mark is not closed"),
        (AZURE + "soon,1,8\n", "trace:4: the time is 'soon'"),
        (AZURE.replace("2023-11-16", "1/2/2023").replace("2023-11-17", "2/2/2023"), "trace:3: cannot tell whether"),
        ("a,b\n1,2\n", "no trace that trimtab knows"),
        (AZURE.encode("utf-16"), "save it as UTF-8"),
        ("{" * 2_000_000, "trace:1: a line may have at most"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_trace_gets_a_message_with_its_line(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)
