"""The suites leave no test out unnoticed, and their layouts meet in pairs."""

import itertools

import pytest

from tests.layouts import CPU, DDP, EVERY, FSDP, SHIPPED, ZERO2
from tests.ranks import Case
from tests.selection import LAYOUTS, in_part, is_in


def chosen(suite, layouts, *markers):
    cases = [Case("module", "test", layout, number, {}, layouts) for layout in layouts for number in range(2)]
    return {(case.layout, case.number) for case in cases if is_in(suite, markers, case)}


def both(layouts):
    return set(itertools.product(layouts, range(2)))


def test_a_feature_runs_on_one_process_and_one_sharded_layout():
    assert chosen("quick", EVERY) == both([CPU]) | {(FSDP, 0)}
    assert chosen("all", EVERY) == both([CPU, FSDP])
    assert chosen("quick", [DDP, ZERO2]) == both([ZERO2])
    assert chosen("matrix", EVERY, "slow", "matrix") == both(EVERY)


def test_the_markers_widen_and_narrow_that():
    quick, every = ([layout for layout in LAYOUTS[suite] if layout in EVERY] for suite in ("quick", "all"))
    assert chosen("quick", EVERY, "contract") == both(quick)
    assert chosen("quick", EVERY, "per_backend") == chosen("quick", EVERY)
    assert chosen("all", EVERY, "per_backend") == chosen("all", EVERY, "contract", "slow") == both(every)
    assert chosen("quick", EVERY, "contract", "slow") == chosen("all", EVERY, "contract", "matrix") == set()


def test_the_layouts_meet_in_pairs():
    def family(layout):
        return "ZeRO" if layout.is_zero else "FSDP" if layout.is_sharded else "replicas"

    layouts = LAYOUTS["all"]
    assert {layout.config for layout in layouts} == {layout.config for layout in SHIPPED}
    for trait in (lambda x: x.sim, lambda x: x.precision == "no", lambda x: x.ranks == 2):
        assert len({(family(layout), trait(layout)) for layout in layouts}) == 6
    assert len({(layout.is_zero, layout.precision) for layout in layouts}) == 6
    assert {family(layout) for layout in layouts if layout.offloads} == {"ZeRO", "FSDP"}
    assert not any(layout.sim for layout in LAYOUTS["quick"]), "That needs a compiler."


@pytest.mark.parametrize("parts", [1, 3, 8])
def test_the_parts_hold_each_group_once(parts):
    groups = [name for size, name in enumerate("abcdef", 1) for _ in range(size)]
    assert sorted(name for part in range(parts) for name in in_part(groups, part + 1, parts)) == list("abcdef")
    assert in_part(groups, 1, 3) == {"a", "f"}
