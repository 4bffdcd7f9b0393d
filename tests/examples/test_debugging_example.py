"""The walk-through of docs/debugging.md."""

import re
import runpy
import warnings

from disttrain import DisttrainWarning
from tests.launching import ROOT
from tests.reporting import report_json


def run_example(capsys, folder, *flags):
    with warnings.catch_warnings(action="error", category=DisttrainWarning):
        runpy.run_path(str(ROOT / "examples" / "debugging.py"))["main"](["--run-dir", str(folder), *flags])
    accuracy = float(re.search(r"validation accuracy: (\S+)", capsys.readouterr().out)[1])
    return accuracy, report_json(folder)


def test_the_report_names_all_three_faults(tmp_path, capsys):
    accuracy, report = run_example(capsys, tmp_path)
    found = {finding["kind"]: finding["layers"] for finding in report["findings"]}
    assert accuracy < 0.2
    assert list(found) == ["incidents", "absent", "vanishing"]
    assert found["absent"] == ["norm"] and found["vanishing"][:2] == ["embed", "blocks.0"]
    assert "dataset index 700 is in all" in report["findings"][0]["message"]


def test_the_fixed_model_learns_and_the_report_is_quiet(tmp_path, capsys):
    accuracy, report = run_example(capsys, tmp_path, "--fixed")
    assert accuracy > 0.85
    assert (report["findings"], report["notes"]) == ([], [])
