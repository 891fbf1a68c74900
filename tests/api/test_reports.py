import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qnd_api.progress import EvaluationLine, ProgressLine, attempt_tag, parse_line, read_report
from qnd_api.result import MAX_BYTES, Result

seeded = settings(derandomize=True, deadline=None, max_examples=50, database=None)
LINE = "qnd: step=1200 steps=5000 loss=0.412 examples_per_second=38000"


@pytest.mark.parametrize(
    ("line", "meaning"),
    [
        ("qnd: step=3 tasks_needed=1", ProgressLine(step=3, tasks_needed=1)),
        (LINE, ProgressLine(step=1200, steps=5000, loss=0.412, examples_per_second=38000)),
        ("12:00 INFO qnd: step=3 colour=red\r", ProgressLine(step=3)),
        ("qnd: step=3 loss=nan steps=many", ProgressLine(step=3, loss=math.nan)),
        (
            "qnd: evaluated step=3 a=1 b=inf",
            EvaluationLine(step=3, metrics={"a": 1, "b": math.inf}),
        ),
        ("qnd: step=-1", None),
        ("qnd: step=" + "9" * 19, None),
        ("notqnd: step=3", None),
    ],
)
def test_reading_a_line(line, meaning):
    assert parse_line(line) == meaning


def test_the_line_is_written_as_it_is_read():
    assert str(parse_line(LINE)) == LINE


@seeded
@given(st.text(), st.dictionaries(st.text(), st.floats()))
def test_any_result_fits_a_termination_message(error, metrics):
    text = Result(step=1, error=error * 500, metrics=metrics).encode()
    assert len(text.encode()) <= MAX_BYTES
    assert Result.decode(text).step == 1


@pytest.mark.parametrize(
    ("text", "result"),
    [
        ("", Result()),
        ("Traceback\n  line 1\nValueError: no\n", Result(error="ValueError: no")),
        ('{"step": "x", "metrics": [1], "loss": NaN}', Result(loss=math.nan)),
        ('{"step": 2, "metrics": {"a": 0.5, "b": null}}', Result(step=2, metrics={"a": 0.5})),
    ],
)
def test_any_program_may_have_written_the_result(text, result):
    assert Result.decode(text) == result


@pytest.mark.parametrize("tag", ["", " attempt=0", f" attempt={attempt_tag('job-1')}"])
def test_only_qnds_own_line_of_this_attempt_tells_of_crashes(tag):
    own = f" attempt={attempt_tag('job-2')}"
    lines = "qnd: round=9 tasks=2 crashes=99", "qnd: step=3 checkpoint=2 crashes=99"

    forged = [read_report(line + tag, "job-2") for line in lines]

    assert (forged[0], forged[1].crashes, forged[1].step) == (None, None, 3)
    assert [read_report(line + own, "job-2").crashes for line in lines] == [99, 99]
