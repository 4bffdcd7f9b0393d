"""What is released stays. Add to public_surface.txt; a line may only gain arguments or defaults."""

import enum
import importlib
import inspect
import re
from pathlib import Path

from disttrain import State
from disttrain.data import MicroBatch
from disttrain.runtime.checks import NAMES
from disttrain.supervised import Trainer
from disttrain.supervised.views import Gradients, Weights
from tests.launching import ROOT

MODULES = ("disttrain", "disttrain.handlers", "disttrain.metrics", "disttrain.checkpoint")
# Public methods of classes that also have methods for the package's own use.
METHODS = {
    "Engine": "run terminate on add_event_handler remove_event_handler has_event_handler fire_event "
    "terminate_epoch set_data state_dict load_state_dict",
    "Metric": "attach reset update compute",
    "Checkpoint": "attach",
    "EMAHandler": "attach applied teacher",
    "TensorboardLogger": "attach attach_output_handler attach_opt_params_handler watch close",
    "EarlyStopping": "attach",
    "ProgressBar": "attach log_message",
    "Profiler": "attach",
    "RollBack": "attach",
    "SpikeGuard": "attach",
    "TimeLimit": "attach",
    "Validation": "attach",
}


def described(name, function):
    """The signature, without annotations or the addresses of default functions."""
    signature = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    parameters = [p.replace(default=p.default.__name__) if inspect.isroutine(p.default) else p for p in parameters]
    return f"{name}{signature.replace(parameters=parameters, return_annotation=signature.empty)}"


def surface():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if isinstance(value, enum.EnumMeta):
                yield from [path, *(f"{path}.{member.name}" for member in value)]
            elif value is State or (isinstance(value, type) and issubclass(value, BaseException)):
                yield path
            else:
                yield described(path, value)
            yield from (
                described(f"{path}.{method}", getattr(value, method)) for method in METHODS.get(name, "").split()
            )
    yield from (f"state.{field}" for field in State.__dataclass_fields__)
    internal = ("order_checksum", "origin", "size_is_known", "term_counts", "term_weights", "places", "lengths")
    yield from (f"micro_batch.{field}" for field in MicroBatch.__dataclass_fields__ if field not in internal)
    yield described("trainer.full_state_dict", Trainer.full_state_dict)
    for method in ("names", "norms", "total_norm", "full", "set", "apply_"):
        yield described(f"trainer.weights.{method}", getattr(Weights, method))
        yield described(f"trainer.gradients.{method}", getattr(Gradients, method))
    yield described("trainer.gradients.scale_", Gradients.scale_)


def test_the_public_surface_is_frozen():
    assert list(surface()) == Path(__file__).with_name("public_surface.txt").read_text().splitlines()


def test_the_manual_names_all_of_it():
    page = "".join((ROOT / "docs" / name).read_text() for name in ("reference.md", "api.md"))
    assert [line for line in surface() if line.partition("(")[0].rpartition(".")[2] not in page] == []


def test_the_reference_shows_every_handler_and_the_manual_every_check():
    reference, checks = ((ROOT / "docs" / name).read_text() for name in ("reference.md", "checks.md"))
    handlers = importlib.import_module("disttrain.handlers").__all__
    assert [name for name in handlers if f"::: disttrain.handlers.{name}\n" not in reference] == []
    assert re.findall(r"^\| `(\w+)` \|", checks, re.MULTILINE) == list(NAMES)
