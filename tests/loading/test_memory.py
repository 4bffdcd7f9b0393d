"""The peak memory of real ranks while they load a model."""

import sys

import pytest
import torch

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak resident size")]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    from benchmarks import loading

    if torch.cuda.is_available():
        pytest.skip("measures ranks on the CPU")
    folder = tmp_path_factory.mktemp("models")
    return loading, folder, loading.write_models(folder)


@pytest.mark.parametrize(
    ("config", "how", "stage"),
    [
        ("fsdp", "weights", "Until the trainer exists"),
        pytest.param("fsdp", "seed", "Until the trainer exists", marks=pytest.mark.matrix),
        ("deepspeed_zero3", "weights", "Until the engine starts"),
    ],
)
def test_one_of_four_ranks_holds_at_most_half_the_model(models, config, how, stage):
    loading, folder, size = models
    assert 0.2 * size < loading.measure(folder, config, how, goes_on=False)[stage] <= 0.5 * size
