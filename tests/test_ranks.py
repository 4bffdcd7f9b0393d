"""The harness for tests on real ranks."""

import os

import pytest

from tests import ranks as harness
from tests.layouts import DDP


@harness.on_ranks([], number=[0, 1])
def note_the_process(ranks, number):
    (ranks.tmp / f"{ranks.rank}.pid").write_text(str(os.getpid()))


@pytest.mark.slow
def test_a_long_launch_leaves_its_other_cases_to_the_next(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(harness, "LAUNCH_SECONDS", 0)
    cases = [harness.Case(__name__, "note_the_process", DDP, number, {}) for number in (0, 1)]
    launches = harness.Launches(cases, lambda name: tmp_path_factory.mktemp("paused"))
    assert [launches.failure_of(case) for case in cases] == ["", ""]
    assert len({file.read_text() for file in tmp_path_factory.getbasetemp().glob("paused?/*/0.pid")}) == 2
