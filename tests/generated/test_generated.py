"""A sample of the generated scripts, and proof that their judge can fail. `python -m tests.generated` runs many."""

import copy
import dataclasses
import sys
from collections import Counter

import pytest

from tests.generated import __main__ as command
from tests.generated import reference, training
from tests.generated.grammar import LossScript
from tests.generated.script import TABLES, Script, draw, each_kind_alone
from tests.generated.verdict import complaint_about, examine, judge
from tests.launching import ROOT
from tests.layouts import CPU, DDP, FSDP, FSDP1, HSDP, SHIPPED, ZERO1, ZERO2, ZERO3
from tests.ranks import on_ranks

pytestmark = pytest.mark.per_backend

# Each layout has seeds of its own, so that together they cover more. A script costs most under ZeRO and on 4 ranks.
SEEDS = {
    CPU: range(810, 900),
    DDP: range(100, 125),
    FSDP: range(200, 215),
    FSDP1: range(300, 306),
    HSDP: range(400, 403),
    ZERO1: range(500, 503),
    ZERO2: range(600, 610),
    ZERO3: range(700, 705),
}


@pytest.mark.slow
@on_ranks(SHIPPED)
def test_generated_scripts_are_exact_or_stopped(ranks):
    scripts = [draw(seed, ranks.layout) for seed in SEEDS[ranks.layout]]
    verdicts = {script: examine(script, ranks.rank, ranks.tmp, ranks.gather) for script in scripts}
    complaint = complaint_about(Counter(verdict.outcome for verdict in verdicts.values()))
    others = [f"{v.outcome}: {script}\n    {v.detail}" for script, v in verdicts.items() if v.outcome != "exact"]
    assert complaint is None, "\n".join([complaint, *others])


@pytest.mark.slow
def test_each_kind_alone_through_the_command(capsys):
    status = command.main(["--layouts", CPU.id, "--each-kind"])
    output = capsys.readouterr().out
    assert status == 0, output
    assert sum(map(int, output.split()[-3:])) == len(each_kind_alone(CPU))


def test_the_quick_sample_holds_every_kind():
    scripts = [draw(seed, layout) for layout, seeds in SEEDS.items() for seed in seeds]
    for name, table in TABLES.items():
        assert {getattr(script, name) for script in scripts} == set(table)


def test_a_reported_script_can_be_typed_in():
    script = draw(17, FSDP)
    assert script == draw(17, FSDP) != draw(18, FSDP)
    assert Script(FSDP, **dict(map(command.setting, str(script).split()))) == script
    for mistake in ("loss=none", "colour=red", "states_size=yes", "batch_size=many"):
        with pytest.raises(ValueError):
            command.setting(mistake)


def test_the_reference_runs_no_code_of_disttrain():
    files = set()
    sys.setprofile(lambda frame, event, argument: files.add(frame.f_code.co_filename))
    try:
        for seed in range(5):
            reference.train(draw(seed, CPU), [[[0, 1, 2], [3]], [[4, 5]]], [6, 7])
    finally:
        sys.setprofile(None)
    assert reference.__file__ in files
    assert not [file for file in files if file.startswith(str(ROOT / "disttrain"))]


RIGHT = Script(CPU, handler="validate", last_window=0.6)
# One mistake each in what a rank saw, and a word of the verdict.
MISTAKES = {
    "weights": lambda seen: seen.weights["head.bias"].add_(1e-4),
    "state.loss": lambda seen: setattr(seen.updates[2], "loss", seen.updates[2].loss * 1.001),
    "state.samples": lambda seen: setattr(seen.updates[2], "samples", 6),
    "trained on": lambda seen: seen.updates[2].ids.pop(),
    "evaluation": lambda seen: setattr(seen, "evaluation", seen.evaluation * 1.001),
    "called": lambda seen: setattr(seen, "loss_calls", 13),
    "false alarm": lambda seen: seen.stop.append("Pass a count_fn."),
    "library's error": lambda seen: setattr(seen, "crash", "KeyError"),
}


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    return training.train(RIGHT, 0, tmp_path_factory.mktemp("generated"))


@pytest.mark.parametrize("word", MISTAKES)
def test_the_judge_finds_a_small_mistake(seen, word):
    assert judge(RIGHT, [seen]).outcome == "exact"
    seen = copy.deepcopy(seen)
    MISTAKES[word](seen)
    verdict = judge(RIGHT, [seen])
    assert verdict.outcome == "wrong" and word in verdict.detail


def test_only_a_fitting_error_on_all_ranks_excuses_a_missing_update(tmp_path):
    script = Script(CPU, loss="own_parameter", batch="dict_target")
    stopped = training.train(script, 0, tmp_path)
    silent, misled = (dataclasses.replace(stopped, stop=stop) for stop in ([], ["Pass a count_fn."]))
    assert judge(script, [stopped]).outcome == "stopped"
    for everyone in ([silent], [misled], [stopped, silent]):
        assert judge(script, everyone).outcome == "wrong"


@on_ranks([CPU, DDP, FSDP, ZERO3])
def test_losses_from_the_grammar_are_exact_or_stopped(ranks):
    seeds = {CPU: range(60), DDP: range(60, 75), FSDP: range(75, 83), ZERO3: range(83, 87)}[ranks.layout]
    verdicts = {seed: LossScript(ranks.layout, seed).examine(ranks.gather) for seed in seeds}
    assert complaint_about(Counter(outcome for outcome, _ in verdicts.values())) is None, verdicts


@pytest.mark.parametrize("seed", [366, 633])
def test_pairs_of_which_few_have_a_term(seed):
    assert LossScript(CPU, seed).examine(lambda value: [value])[0] != "wrong"


def test_a_logged_term_that_sees_the_padding_of_joined_outputs():
    assert LossScript(CPU, 1207).examine(lambda value: [value])[0] == "exact"


def test_the_grammar_s_judge_finds_a_wrong_weighting():
    outcomes = [
        LossScript(CPU, seed).examine(lambda value: [value], count_fn=len, skip_checks="all") for seed in range(20)
    ]
    assert sum(outcome == "wrong" for outcome, _ in outcomes) >= 10


def test_refusing_much_does_not_pass():
    assert complaint_about(Counter(exact=90, stopped=10)) is None
    assert "stopped" in complaint_about(Counter(exact=89, stopped=11))
    assert "wrong" in complaint_about(Counter(exact=99, wrong=1))
