"""Nothing in out_dir is lost, whoever wrote it."""

import shutil

import pytest

from opscope import OpscopeError
from opscope.bench.folder import create_run, publish


def run_with(out, text):
    run = create_run(out)
    publish(run, "results.json", text)
    return run


def test_each_run_has_its_own_folder_and_the_latest_results_lie_on_top(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "run-1").write_text("mine too")
    runs = [run_with(tmp_path, text) for text in ("first", "second")]
    assert [run.name for run in runs] == ["run-2", "run-3"]
    assert [(run / "results.json").read_text() for run in (*runs, tmp_path)] == ["first", "second", "second"]
    assert [(tmp_path / name).read_text() for name in ("notes.txt", "run-1")] == ["mine", "mine too"]


def test_old_runs_may_be_cleared_away(tmp_path):
    shutil.rmtree(run_with(tmp_path, "first"))
    run_with(tmp_path, "second")
    assert (tmp_path / "results.json").read_text() == "second"


@pytest.mark.parametrize("name", ["results.json", "results.csv"])
def test_results_that_the_user_wrote_or_changed_stop_the_run(tmp_path, name):
    run_with(tmp_path, "first")
    (tmp_path / name).write_text("mine")
    with pytest.raises(OpscopeError, match="Move it away"):
        create_run(tmp_path)
    assert (tmp_path / name).read_text() == "mine"
    assert not (tmp_path / "run-2").exists()


def test_a_change_during_the_run_is_kept_too(tmp_path):
    run = run_with(tmp_path, "one case")
    (tmp_path / "results.json").write_text("mine")
    publish(run, "results.json", "two cases")
    assert [(folder / "results.json").read_text() for folder in (tmp_path, run)] == ["mine", "two cases"]


def test_a_file_is_no_out_dir(tmp_path):
    (tmp_path / "out").write_text("mine")
    with pytest.raises(OpscopeError, match="it is a file"):
        create_run(tmp_path / "out")
