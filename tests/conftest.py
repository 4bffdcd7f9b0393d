import os

import pytest
import torch
from hypothesis import settings

from tests.launching import CLIENT_SETTINGS, share_cores
from tests.ranks import Case, Launches
from tests.selection import SLOW_LAUNCHES

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)
share_cores()
os.environ.update(CLIENT_SETTINGS)


def _case_of(item):
    case = getattr(item, "callspec", None) and item.callspec.params.get("case")
    return case if isinstance(case, Case) else None


def pytest_addoption(parser):
    parser.addoption("--layout", action="append", help="run cases on ranks only on this layout, such as fsdp-2")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if wanted := config.getoption("layout"):
        others = {item for item in items if (case := _case_of(item)) and case.layout.id not in wanted}
        config.hook.pytest_deselected(items=list(others))
        items[:] = [item for item in items if item not in others]
    for item in items:
        if item.name.startswith(SLOW_LAUNCHES):
            item.add_marker(pytest.mark.slow)
        case = _case_of(item)
        needed = case.layout.ranks if case else 1
        if item.get_closest_marker("gpu") and torch.cuda.device_count() < needed:
            item.add_marker(pytest.mark.skip(reason=f"needs {needed} GPUs"))


@pytest.fixture(scope="session")
def launches(request, tmp_path_factory):
    return Launches([case for item in request.session.items if (case := _case_of(item))], tmp_path_factory.mktemp)
