"""Months, dates and times as people type them."""

from datetime import datetime
from unittest import mock

import pytest

from gpubus.cli import accounts, history
from gpubus.inputs.times import read_future, read_period
from pipeline.errors import UsageError
from pipeline.zones import read_zone

NOW = datetime(2026, 3, 29, 12, 0, tzinfo=read_zone("europe/berlin"))
FEBRUARY = "2026-02-01T00:00+01:00", "2026-03-01T00:00+01:00"
THE_13TH = "2026-02-13T00:00+01:00", "2026-02-14T00:00+01:00"
PERIODS = {
    FEBRUARY: ["2026-02", "2026-2", "2026/02", "2026.02", "02/2026", "feb", "February", "Feb 2026", "last month", " Last-Month "],
    ("2025-09-01T00:00+02:00", "2025-10-01T00:00+02:00"): ["Sept", "september"],
    THE_13TH: ["2026-02-13", "20260213", "13.2.2026", "13/02/2026", "2/13/2026", "13 Feb", "February 13th, 2026", "13-Feb-2026"],
    ("2026-03-29T00:00+01:00", "2026-03-30T00:00+02:00"): ["today"],
    ("2026-03-29T03:00+02:00",): ["03:00", "3:00", "3am", "3 AM", "today at 03:00", "2026-03-29T03:00", "2026-03-29 03:00:00", "9h"],
    ("2026-03-28T15:30+01:00",): ["15:30", "3:30 pm", "yesterday 15:30", "28 Mar 15:30", "19h30m ago"],
    ("2026-03-28T11:00+01:00",): ["1d", "24h", "1 day ago", "24 Hours", "23hrs 60min"],
    ("2026-02-13T03:00+00:00",): ["2026-02-13T03:00:00Z", "2026-02-13 03:00 UTC", "2026-02-13T03:00:00.000+00:00", "2026-02-13T03:00:00.000000001Z", "Fri, 13 Feb 2026 03:00:00 +0000"],
    ("2026-02-13T03:00-05:00",): ["2026-02-13T03:00-05:00", "2026-02-13 03:00 -0500", "2026-02-13 03:00 UTC-5"],
}  # fmt: skip
REFUSED = {
    "03/02/2026": "write 2026-02-03 or 2026-03-02",
    "2025-10-26 02:30": "came twice or never",
    "2026-03-29 02:30": "came twice or never",
    "2026-02-30": "is no duration, date or time",
    "202611": "is no duration, date or time",
    "25:00": "is no duration, date or time",
    "1 month": "is no duration, date or time",
    "500ms": "is no duration, date or time",
    "1M": "is no duration, date or time",
    "999999999w": "is no duration, date or time",
    "1.5h": "is no duration, date or time",
    "11": "is no duration, date or time",
    "5/5": "is no duration, date or time",
    "1/2/26": "is no duration, date or time",
    "Nov 32": "is no duration, date or time",
    "2026": "is no duration, date or time",
    "monday": "is no duration, date or time",
    "2026-02-03 3": "is no duration, date or time",
    "2026-02 03:00": "is no duration, date or time",
    "03:00 EST": "is no duration, date or time",
    "1960-01": "out of range",
    "": "is no duration, date or time",
}


@pytest.mark.parametrize(("text", "want"), [(t, w) for w, texts in PERIODS.items() for t in texts])
def test_each_spelling_gives_the_same_period(text, want):
    period = read_period("--from", text, NOW)
    assert [each.isoformat(timespec="minutes") for each in period] == [want[0], want[-1]]


@pytest.mark.parametrize(("text", "cause"), REFUSED.items())
def test_what_is_ambiguous_or_no_time_is_refused(text, cause):
    with pytest.raises(UsageError, match=f"--from: .*{cause}"):
        read_period("--from", text, NOW)


COMING = {
    "2026-03-29T14:00+02:00": ["2h", "in 2 hours", "+2h", "120m", "14:00", "2pm", "today 14:00", "sun 14:00", "29 Mar 14:00"],
    "2026-03-30T08:00+02:00": ["08:00", "tomorrow 08:00", "Tomorrow at 8am", "Monday 08:00", "mon, 30 Mar 08:00", "2026-03-30T08:00"],
    "2026-03-30T00:00+02:00": ["tomorrow", "monday", "2026-03-30", "30 Mar"],
    "2026-04-04T02:30+02:00": ["sat 02:30", "Saturday at 2:30 am"],
    "2026-04-05T08:00+02:00": ["sun 08:00"],
    "2026-03-30T08:00+00:00": ["2026-03-30T08:00:00Z", "08:00 UTC", "mon 08:00 UTC"],
}  # fmt: skip
NOT_COMING = {
    "is in the past": ["2h ago", "0s", "today 11:00", "today", "yesterday", "28 Mar", "2025-04-01"],
    "is a whole month": ["2026-05", "may"],
    "names two days": ["tue 30 Mar 08:00"],
    "came twice or never": ["2026-10-25 02:30"],
    "can be read in two ways": ["04/05/2026"],
    "is no duration, date or time; write it as 2h": ["", "soon", "8", "-2h", "sat 25:00", "999999999w"],
}  # fmt: skip


@pytest.mark.parametrize(("text", "want"), [(t, w) for w, texts in COMING.items() for t in texts])
def test_each_spelling_gives_the_same_time_to_come(text, want):
    assert read_future("--at", text, NOW).isoformat(timespec="minutes") == want


@pytest.mark.parametrize(("text", "why"), [(t, w) for w, each in NOT_COMING.items() for t in each])
def test_what_is_not_one_time_to_come_is_refused(text, why):
    with pytest.raises(UsageError, match=f"--at: .*{why}"):
        read_future("--at", text, NOW)


def test_a_date_to_come_may_be_in_the_next_year():
    assert read_future("--at", "2 Jan", NOW.replace(month=12)).year == 2027
    assert read_future("--at", " Now", NOW) is None


def test_zones():
    names = ["utc", "+05:30", "UTC-8", "america/new york"]
    assert [str(read_zone(n)) for n in names] == [
        "UTC",
        "UTC+05:30",
        "UTC-08:00",
        "America/New_York",
    ]
    for name in ("Mars", "../etc/passwd", "+99"):
        with pytest.raises(UsageError, match="Europe/Berlin"):
            read_zone(name)


SPANS = [
    ("1 Mar", "31 Mar", "2026-04-01T00:00:00+02:00"),
    ("jan", "jun", "2026-07-01T00:00:00+02:00"),
    ("09:00", "17:00", "2026-03-29T17:00:00+02:00"),
    ("1 Dec", "31 Dec", "2026-01-01T00:00:00+01:00"),
    ("14:00", "17:00", "2026-03-28T17:00:00+01:00"),
    # These are the wrong way round, and stay so for the server to refuse.
    ("10 Mar", "5 Mar", "2026-03-06T00:00:00+01:00"),
    ("11:00", "09:00", "2026-03-29T09:00:00+02:00"),
    ("today", "yesterday", "2026-03-29T00:00:00+01:00"),
    ("1h", "2h", "2026-03-29T10:00:00+02:00"),
]


@pytest.mark.parametrize(("since", "until", "end"), SPANS)
def test_the_end_of_a_span_may_be_later_this_day_or_year(since, until, end):
    assert dict(accounts._span(None, since, until, NOW))["to"] == end
    with mock.patch.object(history, "datetime", **{"now.return_value": NOW}):
        assert history._span(since, until, NOW.tzinfo)[0]["until"] == end


def test_the_hour_that_comes_twice_is_not_taken_for_the_future():
    now = datetime(2025, 10, 26, 2, 10, fold=1, tzinfo=NOW.tzinfo)
    assert accounts._span(None, "30m", None, now) == [("from", "2025-10-26T02:40:00+02:00")]


@pytest.mark.parametrize("month", ["11", "202611", "3 Nov"])
def test_what_is_no_month_is_answered_with_the_forms_of_a_month(month):
    with pytest.raises(UsageError, match="is no month; write it as 2026-11"):
        accounts._span(month, None, None, NOW)
