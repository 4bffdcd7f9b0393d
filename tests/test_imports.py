"""Imports run one way. import-linter keeps the packages in layers, and this keeps the modules free of circles."""

import ast
import graphlib
import re

import pytest

from disttrain.logs import tags
from tests.launching import ROOT

FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "disttrain").rglob("*.py")
}


def imported_by(source):
    """Also inside functions, and under TYPE_CHECKING."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "Imports are absolute."
            for alias in node.names:
                module = f"{node.module}.{alias.name}"
                yield module if module in FILES else node.module


def sort_modules(sources):
    return list(
        graphlib.TopologicalSorter({name: set(imported_by(text)) for name, text in sources.items()}).static_order()
    )


def test_no_module_imports_itself_by_any_path():
    assert set(sort_modules({name: path.read_text() for name, path in FILES.items()})) >= FILES.keys()


@pytest.mark.parametrize("hiding_place", ["def later():", "if TYPE_CHECKING:"])
def test_a_hidden_circle_is_found(hiding_place):
    sources = {name: path.read_text() for name, path in FILES.items()}
    sources["disttrain.supervised.options"] += f"{hiding_place}\n    from disttrain.supervised.trainer import Trainer"
    with pytest.raises(graphlib.CycleError):
        sort_modules(sources)


def test_each_tag_is_spelt_once():
    sections = "|".join([tags.TRAIN, tags.SPEED, tags.MEMORY, tags.LEARNING_RATE])
    spelling = re.compile(rf"({sections})/|(grads|weights|activations)_(norm|nonfinite|$)")
    found = [
        (name, node.value)
        for name, path in FILES.items()
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and spelling.match(node.value)
    ]
    assert [(name, text) for name, text in found if name != tags.__name__] == []


def private_names_in(source):
    """Those that the module takes from objects other than its own."""
    tree = ast.parse(source)
    nodes = list(ast.walk(tree))
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    own |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    own |= {node.attr for node in nodes if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "self"}
    # These are public, despite their names.
    own |= {"_replace", "_fields", "_asdict", "_make", "_exit", "_getframe", "_current_frames"}
    for node in nodes:
        names = []
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") != "aten":
            names = [node.attr]
        elif isinstance(node, ast.ImportFrom):
            names = [*node.module.split("."), *(alias.name for alias in node.names)]
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("getattr", "hasattr", "setattr"):
            names = [found.value for found in node.args[1:2] if isinstance(found, ast.Constant)]
        yield from (name for name in names if re.fullmatch(r"_(?!disttrain)[A-Za-z]\w*", str(name)) and name not in own)


def test_private_names_lie_in_one_module_for_each_library():
    assert set(private_names_in("import torch\ntorch._C\ngetattr(x, '_y')")) == {"_C", "_y"}
    found = {name: set(private_names_in(path.read_text())) for name, path in FILES.items() if "compat" not in name}
    # This one is the module for torchmetrics and Ignite.
    del found["disttrain.metrics.foreign"]
    assert {name: names for name, names in found.items() if names} == {}
