"""What a request is charged, and what its record says."""

import uuid

import pytest

from orchestrator.errors import InputError
from orchestrator.report.usage import _phases_s
from orchestrator.usage.queries import Span
from tests.support.control_plane import EPOCH_S

LEFT = {"flags": "DC"}
RUNNING = {"first_ms": 1, "is_stream": True, "begun_prompts": 1, "prompt_tokens": 1800, "output_tokens": 30}


def test_a_request_is_counted_once_whichever_report_comes_first_or_never(desk):
    keys = [str(uuid.uuid4()) for _ in range(4)]
    desk.frontend(keys[0])
    desk.deliver()
    for key in keys[:3]:
        desk.gateway(key)
    for key in (f"{keys[1]}-0", f"{keys[1]}-1", keys[3]):
        desk.frontend(key)
    desk.wait(100)
    totals = desk.usage()["web"]
    assert (totals.requests, totals.judged, totals.attained, totals.prompt_tokens, totals.errors) == (3, 2, 2, 300, 0)


@pytest.mark.parametrize(
    ("fields", "status", "tokens"),
    [
        (LEFT | {"meter": {"first_ms": 1}}, 499, 104),
        (LEFT, 200, 110),
        ({"flags": "UC", "meter": {}}, 502, 104),
        ({"meter": {"has_failed": True}}, 502, 104),
        ({"status": 500, "meter": {}}, 500, 104),
    ],
)
def test_a_stream_that_ends_early_is_an_error_and_is_charged_what_the_frontend_counted(desk, fields, status, tokens):
    record = desk.serve(**fields)
    assert (record.status, record.attains, record.tokens) == (status, status == 200, tokens)
    assert desk.usage()["web"].tokens == desk.debt() == tokens


@pytest.mark.parametrize(
    ("fields", "tokens", "is_estimated"),
    [
        (LEFT | {"meter": RUNNING}, (1800, 30), False),
        ({"meter": RUNNING | {"has_failed": True}}, (1800, 30), False),
        (LEFT | {"meter": RUNNING | {"prompts": 2, "prompt_estimate": 3700}}, (3700, 30), True),
        (LEFT | {"meter": {"prompt_estimate": 50, "images": 2, "is_stream": True}, "status": 0}, (2050, 0), True),
        (LEFT | {"meter": {"prompt_estimate": 50, "answers": 2, "max_tokens": 99}, "status": 0}, (50, 20), True),
        (LEFT | {"meter": {"prompt_estimate": 50}, "status": 0, "sent_ms": None}, (0, 0), False),
        ({"meter": {"prompt_estimate": 50, "is_overloaded": True}, "status": 503}, (0, 0), False),
    ],
)
def test_a_request_that_no_frontend_reports_is_charged_for_the_work_that_it_caused(desk, fields, tokens, is_estimated):
    key = desk.gateway(**fields)
    desk.wait(10)
    record = desk.record(key)
    assert ((record.prompt_tokens, record.output_tokens), record.is_estimated) == (tokens, is_estimated)
    assert desk.usage()["web"].estimated == is_estimated


def test_late_reports_of_several_prompts_replace_the_estimate_even_under_another_controller(desk):
    key = desk.gateway(**LEFT, meter={"prompts": 2, "prompt_estimate": 5000, "is_stream": True})
    desk.wait(600, 60)
    assert "unknown" in _phases_s({"gateway_s": 0, "total_s": 61, "ttft_s": 60}) and desk.record(key).queue_s is None
    desk.restart()
    for part in range(2):
        desk.frontend(f"{key}-{part}", [1, 2], prefill_wait_time_ms=60_000)
        desk.deliver()
    record, totals = desk.record(key), desk.usage()["web"]
    assert (record.tokens, record.queue_s, len(record.prefix_hashes)) == (208, 60, 16)
    assert (totals.requests, totals.tokens, totals.estimated) == (1, 208, 0)


def test_the_wait_at_the_gateway_and_for_decode_count_towards_ttft(desk):
    desk.frontend(key := desk.gateway(sent_ms=1000), kv_transfer_estimated_latency_ms=1000, total_time_ms=1200)
    desk.deliver()
    record = desk.record(key)
    assert (record.ttft_s, record.itl_s, record.attains) == (pytest.approx(2.1), 0.025, False)


def test_hashes_show_a_shared_prefix_within_one_deployment_only_and_each_has_its_own_usage(desk, open_desk):
    first = desk.serve(hashes=[1, 2]).prefix_hashes
    desk.restart()
    second, other = desk.serve(hashes=[1, 3]).prefix_hashes, open_desk(desk.database, "other")
    assert first[:8] == second[:8] != other.serve(hashes=[1]).prefix_hashes and first != second
    assert (desk.usage()["web"].requests, other.usage()["web"].requests) == (2, 1)


def test_an_id_is_found_by_its_beginning_unless_one_is_exactly_that(desk):
    for name in ("7f3c9a11", "7f3c9a22", "7f3c", "7f3d", "100%_", "100ab"):
        desk.gateway(id=name)
    desk.wait(10)

    def found(beginning):
        return sorted(record.id for record in desk.read(lambda queries: queries.with_id(beginning, 10)))

    assert found("7f3c9a") == ["7f3c9a11", "7f3c9a22"] and found("7f3c") == ["7f3c"] and found("100%") == ["100%_"]


def test_a_span_is_read_in_pages_with_each_record_once(desk):
    keys = [desk.gateway() for _ in range(7)]  # which all arrive at the same moment
    desk.wait(10)
    desk.gateway()
    desk.wait(10)
    found, page = [], None
    while not page or page.has_more:
        cursor = page.cursor if page else ""
        page = desk.read(lambda it, cursor=cursor: it.in_order_of_arrival(Span(0, EPOCH_S + 5), ["m"], cursor, 3))
        found += [record.key for record in page.records]
    assert found == keys
    with pytest.raises(InputError):
        desk.read(lambda queries: queries.in_order_of_storing("nan:1", 3))


def test_records_go_after_seven_days_or_past_their_size_and_usage_stays(open_desk, database):
    desk = open_desk(database, top={"records": {"maxSize": "5000B"}})

    def kept():
        return desk.read(lambda queries: queries.count(Span(), ["m"]))

    desk.serve()
    desk.wait(7 * 86_400 - 10, 86_400)
    assert kept() == 1
    desk.wait(20)
    assert kept() == 0
    keys = [desk.wait(1) or desk.gateway() for _ in range(15)]
    desk.wait(10)
    assert kept() == 10 and desk.record(keys[5]) and desk.usage()["web"].requests == 16
