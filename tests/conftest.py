import os

import pytest
import torch
from hypothesis import settings

from tests import selection
from tests.launching import CLIENT_SETTINGS, share_cores
from tests.ranks import Case, Launches

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)
share_cores()
os.environ.update(CLIENT_SETTINGS)


def _case_of(item):
    case = getattr(item, "callspec", None) and item.callspec.params.get("case")
    return case if isinstance(case, Case) else None


def pytest_addoption(parser):
    parser.addoption("--suite", choices=selection.SUITES, default="matrix", help="by default, every case")
    parser.addoption("--layout", action="append", help="run cases on ranks only on this layout, such as fsdp-2")
    parser.addoption("--part", type=_part, metavar="K/N", help="run the Kth of N parts of the suite")


def _part(text):
    part, parts = map(int, text.split("/"))
    if not 1 <= part <= parts:
        raise ValueError(text)
    return part, parts


def _markers_of(item):
    return {marker.name for marker in item.iter_markers()}


def _group_of(item):
    """Tests that share a launch or a module's fixtures."""
    return case.layout.id if (case := _case_of(item)) else item.nodeid.partition("::")[0]


def _require_a_layout(item):
    case, markers = _case_of(item), _markers_of(item)
    if case and "matrix" not in markers and not set(case.named_layouts) & set(selection.LAYOUTS["all"]):
        raise pytest.UsageError(f"{item.nodeid} names no layout of `make test-all`. Add one, or mark it `matrix`.")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        _require_a_layout(item)
    kept = [item for item in items if selection.is_in(config.getoption("suite"), _markers_of(item), _case_of(item))]
    if wanted := config.getoption("layout"):
        kept = [item for item in kept if not (case := _case_of(item)) or case.layout.id in wanted]
    if part := config.getoption("part"):
        groups = selection.in_part(map(_group_of, kept), *part)
        kept = [item for item in kept if _group_of(item) in groups]
    config.hook.pytest_deselected(items=list(set(items) - set(kept)))
    items[:] = kept
    for item in items:
        if (case := _case_of(item)) and case.layout.gpu and torch.cuda.device_count() < case.layout.ranks:
            item.add_marker(pytest.mark.skip(reason=f"needs {case.layout.ranks} GPUs"))


@pytest.fixture(scope="session")
def launches(request, tmp_path_factory):
    return Launches([case for item in request.session.items if (case := _case_of(item))], tmp_path_factory.mktemp)
