"""Tokens per second and model FLOPs utilisation, against counts by hand."""

import contextlib
import io

import pytest
import torch
from torch import nn

from disttrain import ConfigurationError, create_supervised_trainer
from disttrain.compat import torch_versions
from disttrain.handlers import TensorboardLogger
from disttrain.logs import tags
from disttrain.logs.probes.speed import BestEffort, FlopCounter
from disttrain.runtime.devices import peak_flops_by_name
from tests.architectures import ARCHITECTURES, VOCABULARY
from tests.event_logs import Log, read_log
from tests.layouts import CPU, DDP, FSDP, FSDP1, ONE_SIM, SIM, ZERO2, ZERO3
from tests.ranks import on_ranks
from tests.support import Net, loader_of, ragged_data, sgd, weights_of

PEAK = 1e9


def watched(folder, model, data, loss_fn=None, peak_flops=PEAK, compiled=False, **options):
    if not compiled:
        torch.compiler.reset()  # torch 2.9 counts nothing once an earlier test has compiled.
    trainer = create_supervised_trainer(model, sgd(model, 0.01), loss_fn, seed=0, **options)
    with TensorboardLogger(folder) as logger:
        logger.watch(trainer, norms_every=3, histograms_every=None, peak_flops=peak_flops)
        trainer.run(data)
    return trainer


def per_sample(log, tag, step):
    return log.scalars[f"speed/{tag}"][step] / log.scalars["speed/samples_per_second"][step]


@on_ranks([CPU, DDP, FSDP, FSDP1, ZERO2, ZERO3, ONE_SIM, SIM[2]])
def test_flops_of_linear_layers_on_any_layout(ranks):
    def build():
        return nn.Sequential(Net().embed, nn.Tanh(), nn.Linear(7, 6))

    x, _ = ragged_data(26)
    trainer = watched(ranks.tmp / "counted", build(), loader_of(x, x), nn.MSELoss(), global_batch_size=8)
    log = read_log(ranks, ranks.tmp / "counted")
    # Forward, and the gradients of the weights and of all inputs but the model's own. The last update has fillers.
    flops = 4 * 2 * (2 * 6 * 7 + 3 * 7 * 6)
    for step in (1, 3, 4):
        assert per_sample(log, "tflops_per_device", step) * ranks.size == pytest.approx(flops / 1e12, rel=1e-5)
        assert per_sample(log, "mfu", step) * ranks.size == pytest.approx(flops / PEAK, rel=1e-5)
    plain = watched(ranks.tmp / "plain", build(), loader_of(x, x), nn.MSELoss(), None, global_batch_size=8)
    assert not {"speed/mfu", "speed/tokens_per_second"} & read_log(ranks, ranks.tmp / "plain").scalars.keys()
    torch.testing.assert_close(weights_of(trainer), weights_of(plain), rtol=0, atol=0)


@on_ranks([CPU, FSDP])
def test_tokens_leave_out_padding_and_fillers(ranks):
    architecture = ARCHITECTURES["llama"]
    watched(ranks.tmp, architecture.build(), architecture.loader(count=25), global_batch_size=12)
    log, lengths = read_log(ranks), [len(sample["input_ids"]) for sample in architecture.samples(25)]
    assert per_sample(log, "tokens_per_second", 1) == pytest.approx(sum(lengths[:12]) / 12, rel=1e-5)
    assert per_sample(log, "tokens_per_second", 3) == pytest.approx(sum(lengths[12:]) / 13, rel=1e-5)


def flops_per_sample(folder, model, **options):
    tokens = torch.arange(40).view(4, 10) % 20 + 3
    trainer = watched(folder, model, [{"input_ids": tokens, "labels": tokens}], **options)
    return (per_sample(Log(folder), "mfu", 1) * PEAK if options.get("peak_flops", PEAK) else None), weights_of(trainer)


@pytest.mark.parametrize("recomputes", [None, {"use_reentrant": False}, {"use_reentrant": True}])
def test_a_transformer_costs_six_per_weight_and_token_without_recomputation(tmp_path, recomputes):
    def build():
        model = ARCHITECTURES["llama"].build(num_key_value_heads=2)
        if recomputes:
            model.gradient_checkpointing_enable(recomputes)
        return model

    weights = 2 * (4 * 16 * 16 + 3 * 16 * 24) + 16 * VOCABULARY
    # Two products forward, and five backward, in each of two layers.
    attention = 2 * 7 * 2 * 10 * 10 * 16
    flops, found = flops_per_sample(tmp_path / "a", build())
    assert flops == pytest.approx(6 * 10 * weights + attention, rel=1e-3)
    torch.testing.assert_close(found, flops_per_sample(tmp_path / "b", build(), peak_flops=None)[1], rtol=0, atol=0)


def test_a_mixture_of_experts_counts_alike_in_both_implementations(tmp_path):
    eager = ARCHITECTURES["mixtral"].build()
    eager.set_experts_implementation("eager")
    grouped = flops_per_sample(tmp_path / "a", ARCHITECTURES["mixtral"].build())[0]
    assert grouped == pytest.approx(flops_per_sample(tmp_path / "b", eager)[0], rel=1e-5)


@pytest.mark.contract
@pytest.mark.parametrize("part", ["model", "forward"])
def test_compiled_code_still_runs_and_is_counted(tmp_path, capsys, part):
    torch.compiler.reset()
    calls = []

    def backend(graph, inputs):
        calls.append("compile")
        return lambda *arguments: calls.append("run") or graph(*arguments)

    x, _ = ragged_data(8)
    model = nn.Sequential(nn.Linear(6, 6))
    if part == "model":
        model = torch.compile(model, backend=backend)
    else:
        model.forward = torch.compile(lambda x: model[0](x), backend=backend)
    watched(tmp_path, model, loader_of(x, x), nn.MSELoss(), compiled=True)
    assert calls == ["compile", *["run"] * 4]
    if torch_versions.release() == (2, 9):
        assert "speed/mfu" not in Log(tmp_path).scalars and "cannot measure FLOPs" in capsys.readouterr().err
        return
    assert per_sample(Log(tmp_path), "mfu", 3) == pytest.approx(4 * 2 * 2 * 36 / PEAK, rel=1e-5)


def test_peaks_are_known_by_whole_words_or_given_in_flops(tmp_path):
    names = ["NVIDIA A100-SXM4-80GB", "NVIDIA H100 PCIe", "NVIDIA H100 80GB HBM3", "NVIDIA L40", "NVIDIA RTX A1000"]
    assert list(map(peak_flops_by_name, names)) == [312e12, 756e12, 989e12, None, None]
    assert peak_flops_by_name("NVIDIA A100-SXM4-40GB MIG 1g.5gb") is None
    assert list(map(peak_flops_by_name, ["GRID A100-4C", "NVIDIA L4-6Q", "NVIDIA H100XM-40C"])) == [None] * 3
    names = ["NVIDIA GH200 480GB", "NVIDIA GB200", "NVIDIA H800", "NVIDIA A10G"]
    assert list(map(peak_flops_by_name, names)) == [989e12, 2500e12, 989e12, 70e12]
    with pytest.raises(ConfigurationError, match="312e12 for 312 TFLOP/s"):
        watched(tmp_path, Net(), [], peak_flops=312)


@pytest.mark.contract
def test_attention_with_grouped_keys_counts_as_with_all_heads():
    def flops(key_heads):
        query, key = torch.randn(2, 4, 5, 8, requires_grad=True), torch.randn(2, key_heads, 5, 8)
        counter = FlopCounter(BestEffort("FLOPs"))
        with counter.counting(is_backward=False):
            output = nn.functional.scaled_dot_product_attention(query, key, key, enable_gqa=True)
        with counter.counting(is_backward=True):
            output.sum().backward()
        return counter.flops

    assert flops(1) == flops(2) == flops(4) == 7 * 2 * 2 * 4 * 5 * 5 * 8


def refuse(*_, **__):
    raise AssertionError("no such shape")


MEASUREMENTS = {
    "disttrain.logs.probes.speed.flop_counter.flop_registry": {"speed/mfu", "speed/tflops_per_device"},
    "disttrain.logs.probes.speed._tokens_in": {"speed/tokens_per_second"},
    "disttrain.logs.probes.speed._positions_in": {tags.PADDING_SHARE},
    "disttrain.logs.probes.speed.peak_memory": {tags.PEAK_MEMORY},
    "disttrain.logs.probes.speed._seconds_between": {tags.RANK_WAIT_SECONDS, tags.SLOWEST_RANK},
}


@on_ranks([DDP], broken=list(MEASUREMENTS))
def test_a_measurement_that_fails_on_one_rank_is_left_out_and_the_run_goes_on(ranks, broken):
    def train(folder):
        architecture = ARCHITECTURES["llama"]
        trainer = watched(ranks.tmp / folder, architecture.build(), architecture.loader(count=18), global_batch_size=6)
        return weights_of(trainer), read_log(ranks, ranks.tmp / folder).scalars.keys()

    expected, all_tags = train("sound")
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stderr(io.StringIO()) as errors:
        if ranks.rank == 1:
            patch.setattr(broken, {torch.ops.aten.mm: refuse} if broken.endswith("registry") else refuse)
        found, fewer_tags = train("broken")
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert all_tags - fewer_tags == MEASUREMENTS[broken]
    assert errors.getvalue().count("rank 1 cannot measure") == ranks.rank
