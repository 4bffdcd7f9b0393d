"""What one rank sends and receives does not grow with the ranks. They are simulated, so only costs count."""

import pytest

from tests.forking import Forked


def check_costs(measure, rank, arguments, most_bytes):
    from benchmarks import scale

    costs = scale.on_a_rank(getattr(scale, measure), rank, 1024, *arguments)
    found = {name: costs[name].bytes for name in most_bytes}
    assert all(0 < found[name] <= most for name, most in most_bytes.items()), found


# One message from each of 1,024 ranks would be 262 kB, and one plan from each 1 MB.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("measure", "rank", "arguments", "most_bytes"),
    [
        ("plain_update", 0, [1], {"A plain update, beyond the bare loop": 10 * 256}),
        ("plain_update", 1, [1], {"A plain update, beyond the bare loop": 12 * 256}),
        ("evaluation", 1, [1], {"An evaluation": 100_000}),
        ("logging_and_saving", 1, [1, 4], {"Logging norms": 5_000, "Logging histograms": 50_000, "A save": 50_000}),
    ],
)
def test_bytes_at_1024_ranks(measure, rank, arguments, most_bytes):
    Forked(check_costs, measure, rank, arguments, most_bytes).succeed()
