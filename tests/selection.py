"""Which cases each suite runs. A test says what it needs by the markers of pyproject.toml."""

from collections import Counter
from dataclasses import replace

from tests.layouts import CPU, DDP, FSDP, FSDP1, HSDP, OFFLOAD2, ONE_SIM, ZERO1, ZERO2, ZERO3, ZERO3_TIGHT

# A feature takes the first of these that it names, among those of one rank and among those of several.
_QUICK = [CPU, FSDP, ZERO3, ZERO2, FSDP1, DDP, replace(FSDP, precision="bf16"), replace(ZERO2, precision="fp16")]
# Chosen in pairs, as tests/test_selection.py checks.
_ALL = [
    *_QUICK,
    HSDP,
    ZERO3_TIGHT,
    replace(ZERO1, precision="bf16"),
    ONE_SIM,
    replace(DDP, precision="fp16", sim=True),
    replace(FSDP1, offload=True, sim=True),
    replace(OFFLOAD2, sim=True),
    replace(ZERO2, sim=True),
]
LAYOUTS = {"quick": _QUICK, "all": _ALL}
SUITES = [*LAYOUTS, "matrix"]


def is_in(suite, markers, case=None):
    """`markers` are the names of the test's markers. `case` is None for a test that does not run `on_ranks`."""
    if suite == "matrix":
        return True
    if "matrix" in markers or (suite == "quick" and "slow" in markers):
        return False
    if case is None:
        return True
    named = [layout for layout in LAYOUTS[suite] if layout in case.named_layouts]
    if "contract" in markers or (suite == "all" and "per_backend" in markers):
        return case.layout in named
    if case.layout.ranks == 1:
        return case.layout == next((layout for layout in named if layout.ranks == 1), None)
    is_the_first = case.layout == next((layout for layout in named if layout.ranks > 1), None)
    # Where one process has run all of a feature's arguments, the quick suite takes only the first to the ranks.
    return is_the_first and (suite == "all" or case.number == 0 or CPU not in named)


def in_part(groups, part, parts):
    """Which of `groups`, one name per test, fall to the `part`th of so many `parts` of about equal size."""
    sizes, chosen = [0] * parts, set()
    for name, size in sorted(Counter(groups).items(), key=lambda item: (-item[1], item[0])):
        smallest = sizes.index(min(sizes))
        sizes[smallest] += size
        if smallest == part - 1:
            chosen.add(name)
    return chosen
