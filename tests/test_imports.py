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
