import time

import pytest

from hazardnb.deploy import progress
from hazardnb.deploy.selection import Criterion, build_validation_record, format_validation_record

CRITERION = Criterion(
    "ap50", {"name": "the median box", "ap50": 0.1}, True, {"misses": 0, "false_alarms": 0.02}
)
START_SCORES = {"ap50": 0.31, "misses": 0.21, "false_alarms": 0.0, "threshold": 0.4}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, []),
        ({"ap50": 0.4, "misses": 0.57}, ["misses is 0.57, against 0.21 for the shipped model"]),
        ({"ap50": 0.3}, ["ap50 is 0.3, against 0.31 for the shipped model"]),
        ({"false_alarms": 0.02}, []),
        ({"false_alarms": 0.03}, ["false_alarms is 0.03, against 0 for the shipped model"]),
        ({"false_alarms": None}, []),
    ],
)
def test_violations_against_the_starting_model(changes, expected):
    assert CRITERION.list_violations(START_SCORES | changes, START_SCORES) == expected


@pytest.mark.parametrize("value", [0.09, None, float("nan")])
def test_low_or_undefined_score_violates_the_baseline(value):
    (violation,) = CRITERION.list_violations({"ap50": value}, None)
    assert violation.endswith("against 0.1 for the median box")


def test_report_shows_the_error_rates_before_and_after():
    scores = {"ap50": 0.4, "misses": 0.2, "false_alarms": None, "threshold": 0.3, "scenes": {}}
    record = build_validation_record(CRITERION, "the trained weights", scores, START_SCORES, {})
    assert format_validation_record(record)[1:] == [
        "  before (the shipped model): ap50 0.31, misses 0.21, false_alarms 0, threshold 0.4",
        "  after (the trained weights): ap50 0.4, misses 0.2, false_alarms undefined, threshold 0.3",
        "  baseline (the median box): ap50 0.1",
    ]


def test_latest_status_is_printed_while_the_caller_is_busy(monkeypatch, capsys):
    monkeypatch.setattr(progress, "REPEAT_INTERVAL_S", 0.01)
    output = ""
    deadline = time.monotonic() + 60
    with progress.print_progress("Reading"):
        progress.report_progress("Sampling", immediate=False)
        while "Sampling" not in output and time.monotonic() < deadline:
            time.sleep(0.01)
            output += capsys.readouterr().out
    assert output.startswith("[0:00] Reading\n")
    assert "Sampling" in output
