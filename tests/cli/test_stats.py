import csv
import io
import json

import pytest
from support import cli, cli_json


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    events = [
        {"ph": "X", "name": f"op{n}", "ts": n * 100, "dur": n + 1, "pid": 1, "tid": 1} for n in range(30)
    ]
    path = tmp_path_factory.mktemp("stats") / "trace.json"
    path.write_text(json.dumps({"traceEvents": events}))
    return path


def test_json_and_csv_have_every_row(source):
    answer = cli_json("stats", source)
    assert (answer["complete"], answer["warnings"], len(answer["rows"])) == (True, [], 30)
    rows = list(csv.DictReader(io.StringIO(cli("stats", source, "--format", "CSV").stdout)))
    assert [row["name"] for row in rows] == [row["name"] for row in answer["rows"]]


def test_a_table_shows_the_top_rows(source):
    lines = cli("stats", source, "--top", "2").stdout.splitlines()
    assert [line.split()[0] for line in lines[:3]] == ["Name", "op29", "op28"]
    assert lines[-1] == "28 more rows: --top 0 shows all."


def test_what_is_missing_goes_to_stderr(source):
    done = cli("stats", source, "--by", "shape")
    assert done.stdout == "No rows.\n" and "--shapes" in done.stderr


def test_an_unknown_view_is_refused_before_any_reading():
    done = cli("stats", "absent.json", "--by", "stpe", check=False)
    assert done.returncode == 2 and "Did you mean 'step'" in done.stderr and "Traceback" not in done.stderr
