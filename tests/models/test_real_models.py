"""Right scripts on other projects' models and data types are exact, and get no warning."""

import copy
import sys

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from disttrain import create_supervised_evaluator, create_supervised_trainer
from disttrain.metrics import Loss
from tests.launching import launch_command, run
from tests.layouts import FSDP1, MAIN, ZERO3
from tests.ranks import on_ranks
from tests.support import record, sgd, update_error, warns, weights_of

pytestmark = pytest.mark.per_backend

SAMPLES, BATCH, WINDOW = 19, 3, 12


def check(model, samples, collate, loss_fn, model_fn=lambda model, x: model(x), make_loader=DataLoader, **options):
    """The reference collates each window as one batch, and trains in float64."""
    reference, start = copy.deepcopy(model).double(), {n: p.detach().clone() for n, p in model.named_parameters()}
    optimizer = sgd(reference, 0.1)

    def loss_of(part):
        x, y = options.get("prepare_batch", tuple)(collate(part))
        return loss_fn(model_fn(reference, x), y)

    for first in range(0, SAMPLES, WINDOW):
        optimizer.zero_grad()
        loss_of(samples[first : first + WINDOW]).backward()
        optimizer.step()

    with warns():
        loader = make_loader(samples, batch_size=BATCH, collate_fn=collate)
        trainer = create_supervised_trainer(
            model, sgd(model, 0.1), loss_fn, global_batch_size=WINDOW, model_fn=model_fn, **options
        )
        sizes = record(trainer, "samples")
        trainer.run(loader)
        metric = Loss(loss_fn, count_fn=options.pop("count_fn", None))
        evaluated = create_supervised_evaluator(model, {"loss": metric}, model_fn=model_fn, **options).run(loader)
    assert sizes == [WINDOW, SAMPLES - WINDOW]
    assert update_error(start, weights_of(trainer), dict(reference.named_parameters())) < 1e-5
    assert evaluated.metrics["loss"] == pytest.approx(loss_of(samples).item(), rel=1e-5)


@on_ranks([*MAIN, FSDP1, ZERO3])
def test_a_language_model_on_batch_encodings(ranks):
    from transformers import BatchEncoding, LlamaConfig, LlamaForCausalLM

    def collate(rows):
        labels = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
        return BatchEncoding({"input_ids": labels.clamp(min=0), "attention_mask": (labels >= 0).long()}), labels[:, 1:]

    def loss_fn(output, labels):
        return cross_entropy(output.logits[:, :-1].transpose(1, 2), labels)

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=31, initializer_range=0.2, **sizes))
    rows = [torch.randint(31, (2 + index % 5,)) for index in range(SAMPLES)]
    check(model, rows, collate, loss_fn, lambda model, x: model(**x))


@on_ranks([*MAIN, FSDP1, ZERO3], level=["graph", "node"])
def test_a_graph_network_on_batches_of_graphs(ranks, level):
    from torch_geometric.data import Batch, Data
    from torch_geometric.loader import DataLoader as GraphLoader
    from torch_geometric.nn import GCN, global_mean_pool

    def predict(model, batch):
        scores = model(batch.x.to(next(model.parameters()).dtype), batch.edge_index)
        return scores if level == "node" else global_mean_pool(scores, batch.batch)

    def graph(nodes):
        y = torch.randint(3, (nodes if level == "node" else 1,))
        return Data(x=torch.randn(nodes, 5), edge_index=torch.randint(nodes, (2, 6)), y=y)

    torch.manual_seed(0)
    graphs = [graph(2 + index % 4) for index in range(SAMPLES)]
    options = {"make_loader": GraphLoader, "prepare_batch": lambda batch: (batch, batch.y)}
    check(GCN(5, 8, 2, 3), graphs, Batch.from_data_list, lambda p, y: cross_entropy(p, y), predict, **options)


def train_a_resnet():
    from tests.third_party import torchvision

    def build(**options):
        torch.manual_seed(0)
        resnet = torchvision().models.resnet
        return resnet.ResNet(resnet.BasicBlock, [1, 1, 1, 1], num_classes=3, **options)

    def predict(model, x):
        return model(x.double() if model.fc.weight.dtype == torch.float64 else x)

    model = build(norm_layer=lambda channels: nn.GroupNorm(4, channels))
    for module in model.modules():
        # A value that rounds across the kink of a ReLU would change a whole term.
        if hasattr(module, "relu"):
            module.relu = nn.Softplus()
    images = [(torch.randn(3, 16, 16), index % 3) for index in range(SAMPLES)]
    check(model, images, torch.utils.data.default_collate, lambda p, y: cross_entropy(p, y), predict)
    model = build()
    with warns():
        trainer = create_supervised_trainer(model, sgd(model, 0.01), nn.CrossEntropyLoss(), global_batch_size=WINDOW)
        trainer.run(DataLoader(images[:WINDOW], BATCH))
    print("checked on", trainer.backend.name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "backend"),
    [
        ("cpu", "single process"),
        pytest.param("ddp", "DDP", marks=pytest.mark.slow),
        pytest.param("fsdp", "FSDP2", marks=pytest.mark.slow),
        pytest.param("deepspeed_zero2", "DeepSpeed ZeRO-2", marks=pytest.mark.slow),
    ],
)
def test_torchvision_s_resnet(config, backend):
    """In a launch of its own, since Transformers would go on to use a torchvision that it can import."""
    command = [sys.executable, "-m", __name__] if config == "cpu" else launch_command(config, "-m", __name__)
    assert f"checked on {backend}" in run(command).output


if __name__ == "__main__":
    train_a_resnet()
