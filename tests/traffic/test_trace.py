import gzip
import json

import pytest

from orchestrator.errors import InputError
from orchestrator.traffic.rates import at_rate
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


def burst_gpt(*times, lengths="500,50", separator=","):
    rows = [("Timestamp", "Request tokens", "Response tokens"), *((time, *lengths.split(",")) for time in times)]
    return "".join(separator.join(map(str, cells)) + "\n" for cells in rows)


@pytest.mark.parametrize(
    ("text", "duration_s"),
    [
        *((burst_gpt(1_750_000_000 * each, 1_750_000_090 * each), 90) for each in (1, 10**3, 10**6, 10**9)),
        *((row(1_750_000_000 * each) + row(1_750_000_090 * each), 90) for each in (1, 1.0, 10**3, 10**6, 10**9)),
        (burst_gpt('"2,25"', '"3"', '"92,25"'), 90),
        (burst_gpt('"0,000"', '"1,500"', '"90,000"'), 90),
        (burst_gpt(1, '"1,500"', 91), 90),
        (burst_gpt(910, '"1,000"'), 90),
        (burst_gpt('"1,000.5"', '"1,090.5"'), 90),
        (burst_gpt("1.000,5", "1.090,5", separator=";"), 90),
        (burst_gpt("0.500", "90.500", separator=";"), 90),
        (burst_gpt("0,5", "90,5", separator="\t"), 90),
        (burst_gpt(0, 90_000).replace("Timestamp", "Timestamp (ms)"), 90),
        (burst_gpt("15:46.7", "16:00.0", "17:16.7"), 90),
        (burst_gpt("59:00.5", "59:59.9", "00:30.5"), 90),
        (burst_gpt("59:00,5", "00:30,5", separator=";"), 90),
        (burst_gpt("23:59:00", "00:00:01", "23:59:59", "00:00:30"), 90),
        (burst_gpt("11:59:00 PM", "12:00:30 AM"), 90),
        (burst_gpt("23:59:00", "24:00:30"), 90),
        (burst_gpt("01:00:00", "09:00:00", "17:00:00"), 16 * 3600),
        (burst_gpt("2025-11-02 01:59:30 EDT", "2025-11-02 01:01:00 est"), 90),
        (burst_gpt("11/2/2025 1:59:30 AM CDT", "11/2/2025 1:01:00 AM CST"), 90),
        (burst_gpt("Sun Mar 30 01:59:30 CET 2025", "Sun Mar 30 03:01:00 CEST 2025"), 90),
        (burst_gpt("2025-03-30 00:59:30 GMT", "2025-03-30 02:01:00 BST"), 90),
        (burst_gpt("2025-03-30 01:59:30 GMT+1", "2025-03-30 03:01:00 GMT+2"), 90),
        (burst_gpt("2025-03-30 10:00:00 IST", "2025-03-30 10:01:30 IST"), 90),
        (burst_gpt("2025-03-30T10:00:00Z", "2025-03-30T11:01:30+01:00"), 90),
        (burst_gpt("10:00:00 30 March 2025", "10:01:30 30 March 2025"), 90),
    ],
)
def test_times_are_read_in_the_unit_that_they_show(tmp_path, text, duration_s):
    assert read(tmp_path, text).requests[-1].due_s == pytest.approx(duration_s, abs=1e-3)


@pytest.mark.parametrize(
    ("text", "unit", "duration_s"),
    [
        ("".join(row(0.25 + second) for second in range(20)), "s", 19),
        ("".join(row(second) for second in range(61)), "s", 60),
        (burst_gpt(*range(0, 60_001, 250)), "ms", 60),
        (burst_gpt(45246.750001, 45246.812501), "d", 5400),
        (burst_gpt(45900.25, 45900.5), "d", 6 * 3600),
        (burst_gpt("45900,5", "45901", separator=";"), "d", 12 * 3600),
        (burst_gpt(0.3125, 0.375), "d", 5400),
        (burst_gpt("15:46", "16:46"), "min", 60),
        (burst_gpt("23:59", "00:01"), "h", 120),
        (burst_gpt('"1,500"', '"61,500"'), "ms", 60),
    ],
)
def test_a_doubtful_unit_stops_it_until_the_flag_is_given(tmp_path, text, unit, duration_s):
    with pytest.raises(InputError, match=f"--time-unit {unit}"):
        read(tmp_path, text)
    assert read(tmp_path, text, time_unit=unit).requests[-1].due_s == pytest.approx(duration_s)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (burst_gpt("00:00:01", "23:59:58", "23:59:59"), "trace:3: cannot tell to which day"),
        (burst_gpt("10:00.5", "50:00.5", "25:00.5"), "cannot tell to which hour"),
        (burst_gpt("2024-01-01 10:00:00", "10:00:05"), "trace:3: .* give every row a date"),
        (burst_gpt("2025-01-01 10:00:00 IST", "2025-01-01 10:00:00 UTC"), "trace:2: .* which time zone IST is"),
        (burst_gpt("2025-01-01 10:00:00 PST", "2025-01-01 10:00:05"), "trace:3: this time names no time zone"),
        (burst_gpt(0, 1, lengths="374.512,44.250"), "must be a whole number"),
        (row(0, 1000, hash_ids=[*range(10)]) + row(900, 1000, hash_ids=[*range(40)]), "--hash-block-size"),
    ],
)
def test_what_cannot_be_told_is_not_guessed(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)


@pytest.mark.parametrize(
    ("cells", "separator", "lengths"),
    [
        (("374.000", "44.000"), ",", (374, 44)),
        (("374,000", "44,000"), ";", (374, 44)),
        (("374.000", "44.000"), ";", (374, 44)),
        (("374.000", "44"), ",", (374, 44)),
        (('"2,000"', "44"), ",", (2000, 44)),
        (("2.000", "44"), ";", (2000, 44)),
        (("4,808", "44"), ";", (4808, 44)),
        (('"4,808.00"', "44.00"), ",", (4808, 44)),
    ],
)
def test_decimals_and_thousands_are_told_apart(tmp_path, cells, separator, lengths):
    text = burst_gpt(separator=separator) + separator.join(["0", *cells])
    assert read(tmp_path, text).requests[0][1:3] == lengths


@pytest.mark.parametrize("size", [16, 64, 512, 1024])
def test_the_size_of_a_block_shows_in_the_number_of_ids(tmp_path, size):
    def ids(user):
        return [*range(1024 // size), *range(10**6 * user, 10**6 * user + user * 1024 // size)]

    trace = read(tmp_path, "".join(row(1000 * user, 1024 + 1024 * user, hash_ids=ids(user)) for user in (1, 2, 3)))
    assert trace.shared_tokens == [0, 1024, 1024] and at_rate(trace.requests, 2)[1].block_tokens == size
    assert str(trace).startswith("3 requests over 2 s, 1.5 a second; on average 3,072 prompt and 9 answer tokens; 22%")


def test_dynamos_own_trace_is_read_packed_and_for_one_model(tmp_path):
    def line(time_ms, model, hashes):
        lengths = {"input_tokens": 100, "output_tokens": 7, "request_received_ms": 1_790_000_000_000 + time_ms}
        request = lengths | {"model": model, "replay": {"trace_block_size": 32, "input_sequence_hashes": hashes}}
        return json.dumps({"timestamp": 3, "event": {"event_type": "request_end", "request": request}}) + "\n"

    text = line(0, "m", [2**63 + 1, 2, 3]) + '{"event": {"event_type": "tool_end"}}\n' + line(5, "other", [])
    packed = gzip.compress((text + line(2000, "m", [2**63 + 1, 2, 4])).encode())
    (tmp_path / "trace.gz").write_bytes(packed)
    trace = read_trace(tmp_path / "trace.gz", model="m")
    assert [request[:3] for request in trace.requests] == [(0, 100, 7), (2, 100, 7)]
    assert (trace.shared_tokens, trace.irregular, trace.start_s) == ([0, 64], {"other_models": 1}, 1_790_000_000)
    (tmp_path / "trace.gz").write_bytes(packed[:-20])
    with pytest.raises(InputError, match="no whole gzip file"):
        read_trace(tmp_path / "trace.gz")


def test_a_trace_over_the_limit_is_refused_before_any_row_is_parsed(tmp_path, monkeypatch):
    monkeypatch.setattr("orchestrator.traffic.trace.MAX_REQUESTS", 100)
    (path := tmp_path / "trace.csv").write_text(
        "Timestamp,Request tokens,Response tokens\n1,too few\n" + "1,5,5\n" * 100
    )
    with pytest.raises(InputError, match="at most 100 rows"):
        read_trace(path)
