"""On the same layout, a resumed run is the unbroken one, bit for bit."""

from tests.layouts import BF16, EVERY, FP16, GPU
from tests.ranks import on_ranks
from tests.resuming import UPDATES, Run, assert_identical


@on_ranks(EVERY + BF16 + FP16 + GPU)
def test_a_resumed_run_ends_on_the_same_bits(ranks):
    expected = Run().finish()
    Run(ranks.tmp).crash_after(4)
    resumed = Run(ranks.tmp, seed=1)
    assert_identical(resumed.finish(), expected)
    assert resumed.updates == list(range(5, UPDATES + 1))
    assert ranks.rank or "resumed from" in ranks.stdout.getvalue()
