"""The short version of `python -m tests.soak`: each kind of fault at least once."""

import pytest

from tests import stores
from tests.soak.driver import DECK, Soak


@pytest.mark.slow
@pytest.mark.parametrize("changes_layout", [pytest.param(False, marks=pytest.mark.matrix), True])
def test_a_run_that_meets_every_fault_ends_as_the_unbroken_one(tmp_path, changes_layout):
    with stores.serve(tmp_path) as server:
        result = Soak(tmp_path, server, len(DECK), seed=1, changes_layout=changes_layout).run()
    assert result.faults.keys() >= set(DECK) and bool(result.faults["other layout"]) == changes_layout
