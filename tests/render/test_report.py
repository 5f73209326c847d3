"""A report with prices, as a table and as CSV."""

import csv
from datetime import UTC, datetime

from rich.console import Console

from consumers.accounting.report import Report, Unknown
from gpubus.client.bill import make_bill
from gpubus.inputs.prices import Prices
from gpubus.render.grid import Page
from gpubus.render.report import csv_text, draw_bill
from pipeline.zones import read_zone

FIRST, THIRD, LAST = (datetime(2026, *day, 23, tzinfo=UTC) for day in [(10, 31), (11, 2), (11, 30)])
BY = ["label:team"]


def item(team, model, booked, measured=0.0, used=None, guaranteed=0.0):
    hours = {"gpu_hours": booked, "measured_gpu_hours": measured, "used_gpu_hours": used}
    hours |= {"guaranteed_gpu_hours": guaranteed, "borrowed_gpu_hours": booked - guaranteed}
    return {"label:team": team, "model": model} | hours


def test_a_table_states_its_span_its_costs_and_what_it_lacks(tmp_path):
    (tmp_path / "p.csv").write_text("model,price\nH100,$2.50\nT4,$0.50\n")
    items = [
        item(None, "L4", 8),
        item("red", "H100", 1000, 500, 100),
        item("red", "Tesla T4", 1000),
    ]
    unknown = [Unknown(since=FIRST, until=THIRD, reason="no-records")]
    report = Report(since=FIRST, until=LAST, items=items, unknown=unknown)
    page = Page(Console(width=80))
    draw_bill(
        page,
        make_bill(report, BY, read_zone("Europe/Berlin"), Prices(tmp_path / "p.csv")),
        BY,
        "",
    )
    assert [line.text for line in page.text()] == [
        "2026-11-01 00:00 to 2026-12-01 00:00, Europe/Berlin",
        "",
        "TEAM   GPU-HOURS  MEASURED     USED    COST $",
        "-          8.000        0%        ?         ?",
        "red    2,000.000       25%  100.000  3,000.00",
        "total  2,008.000       25%  100.000         ?",
        "",
        "Incomplete from 2026-11-01 00:00 to 2026-11-03 00:00: the accounts have no",
        "  records of it, so pods that ended in it are missing.",
        "The price file has no row for L4; add one, or a row for *.",
    ]


def test_users_text_stays_text_in_a_spreadsheet():
    risky = ["007", "1e5", "2026-11", "1-2", "mar-1", "dec1", "1-dec", "TRUE", "=1+1", "@a", "-x"]
    plain = ["vision", "3d-team", "marketing", "may", 'a,"b"']
    report = Report(
        since=FIRST, until=LAST, items=[item(t, "", 1.5) for t in risky + plain], unknown=[]
    )
    rows = list(csv.reader(csv_text(make_bill(report, BY, UTC, None), BY).splitlines()))
    assert [row[0] for row in rows[1:]] == [f"'{text}" for text in risky] + plain
    assert dict(zip(rows[0], rows[-2], strict=True)) == {
        "label:team": "may",
        "gpu_hours": "1.500000",
        "measured_gpu_hours": "0.000000",
        "used_gpu_hours": "",
        "from": "2026-10-31T23:00:00+00:00",
        "to": "2026-11-30T23:00:00+00:00",
        "complete": "yes",
        "guaranteed_gpu_hours": "0.000000",
        "borrowed_gpu_hours": "1.500000",
    }


def test_a_tree_is_priced_by_row_and_counted_once(tmp_path):
    (tmp_path / "p.csv").write_text("model,price\nH100,$2\nT4,$1\n")
    rows = [
        ("lab", None, "H100", 10, 4),
        ("lab", None, "T4", 5, 0),
        ("red", "lab", "H100", 10, 4),
        ("red", None, "T4", 1, 1),
    ]
    items = [
        item("", model, hours, guaranteed=sure)
        | {"team": team, "parent": parent, "day": "2026-11-02"}
        for team, parent, model, hours, sure in rows
    ]
    report, page = Report(since=FIRST, until=LAST, items=items, unknown=[]), Page(Console(width=80))
    bill = make_bill(report, ["team", "day"], UTC, Prices(tmp_path / "p.csv"))
    draw_bill(page, bill, ["team"], "")
    assert [line.text for line in page.text()][2:] == [
        "TEAM   PARENT  GPU-HOURS  GUARANTEED  BORROWED  MEASURED  USED  COST $",
        "lab    -          15.000       4.000    11.000        0%     ?   25.00",
        "red    lab        10.000       4.000     6.000        0%     ?   20.00",
        "red    -           1.000       1.000     0.000        0%     ?    1.00",
        "total             16.000       5.000    11.000        0%     ?   26.00",
        "",
        "A team's row includes its children's hours. The total counts them once.",
    ]
    head, _, child, _ = csv_text(bill, ["team", "day"]).splitlines()
    assert head.startswith("team,day,parent,gpu_hours,")
    assert child.startswith("red,2026-11-02,lab,10.000000,")
