"""Every public name says what it takes, and its example runs."""

import importlib
import inspect
import re
import textwrap

import pytest

import disttrain
from disttrain import create_supervised_evaluator, create_supervised_trainer
from disttrain.handlers import TensorboardLogger
from disttrain.metrics import Accuracy
from disttrain.supervised import Trainer
from disttrain.supervised.views import Gradients, Weights
from tests.docs.test_docs import what_the_reader_has
from tests.released.test_public_surface import METHODS, MODULES

EXPORTED = {name: getattr(module, name) for module in map(importlib.import_module, MODULES) for name in module.__all__}
PUBLIC = EXPORTED | {"Trainer.full_state_dict": Trainer.full_state_dict, "Gradients.scale_": Gradients.scale_}
PUBLIC |= {f"{owner}.{name}": getattr(EXPORTED[owner], name) for owner in METHODS for name in METHODS[owner].split()}
PUBLIC |= {
    f"{view.__name__}.{name}": getattr(view, name)
    for view in (Weights, Gradients)
    for name in ("names", "norms", "total_norm", "full", "set", "apply_")
}
EXAMPLES = {
    name: textwrap.dedent(example)
    for name, value in PUBLIC.items()
    if (example := inspect.cleandoc(value.__doc__ or "").partition("Example:\n")[2])
}


@pytest.mark.parametrize("name", PUBLIC)
def test_the_docstring_gives_every_argument(name):
    value = PUBLIC[name]
    assert value.__doc__
    function = value.__init__ if inspect.isclass(value) else value
    if not inspect.isfunction(function) or function.__module__ == "enum":
        return
    arguments = set() if name == "State" else inspect.signature(function).parameters.keys() - {"self"}
    assert arguments <= set(re.findall(r"\w+", value.__doc__.partition("Example:\n")[0]))


def test_the_main_names_have_an_example():
    handlers = importlib.import_module("disttrain.handlers").__all__
    main = {"create_supervised_trainer", "create_supervised_evaluator", "Engine", "Engine.run", "Metric", *handlers}
    assert main <= EXAMPLES.keys()


def _evaluator_of(model):
    return create_supervised_evaluator(model, {"accuracy": Accuracy()})


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = what_the_reader_has() | EXPORTED | {"disttrain": disttrain}
    model, before = names["model"], names["model"].fc.weight.detach().clone()
    names["trainer"] = create_supervised_trainer(model, names["optimizer"], names["loss_fn"], global_batch_size=64)
    names["evaluator"] = _evaluator_of(model)
    with TensorboardLogger("logs") as names["logger"]:
        exec(compile(EXAMPLES[name], name, "exec"), names)
        # Many examples only attach a handler, which must then work in a run.
        names["trainer"].run(names["train_loader"], max_epochs=4)
        is_same_model = names["model"] is model
        evaluator = names["evaluator"] if is_same_model else _evaluator_of(names["model"])
        assert evaluator.run(names["validation_loader"]).metrics["accuracy"] > 0.5
    assert not is_same_model or not model.fc.weight.equal(before)
