"""The cost of each feature on small models, where it shows most, beside its peer. Arguments pick rows by a word.

The batches are in memory, so that collating hides nothing. Each of our times includes creating the trainer or the
evaluator, and its checks. With SCALE=10, each run has ten times the batches.
"""

import functools
import gc
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import disttrain
from benchmarks.models import blocks, mlp
from benchmarks.timing import DEVICE, interleave, milliseconds, print_table, ratio, timed
from disttrain.checkpoint import export_weights
from disttrain.handlers import EMAHandler, TensorboardLogger
from disttrain.metrics import Accuracy, Loss

SCALE, ROUNDS, CLIP = int(os.environ.get("SCALE", 1)), int(os.environ.get("ROUNDS", 9)), 0.5
PAIRS = [(torch.randn(32, 64), torch.randint(10, (32,))) for _ in range(1000)] * SCALE
TEXTS = [dict.fromkeys(("input_ids", "labels"), torch.randint(2000, (4, 64))) for _ in range(64)] * SCALE
CROSS_ENTROPY = nn.CrossEntropyLoss()
Work = Callable[[Any], object]


def normalised() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 10))


def many_tensors() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 10), *(nn.Linear(10, 10) for _ in range(599)))


def llama(width: int = 128, layers: int = 2, classes: int = 2000) -> Any:
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=classes, num_attention_heads=4, **sizes))


def loss_of(model: nn.Module, batch: Any) -> Tensor:
    if isinstance(batch, dict):
        return model(**{name: value.to(DEVICE) for name, value in batch.items()}).loss
    return CROSS_ENTROPY(model(batch[0].to(DEVICE)), batch[1].to(DEVICE))


def by_hand(model: nn.Module, data: Any = PAIRS, steps: int = 1, after: Callable[[], object] = tuple) -> None:
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for number, batch in enumerate(data, 1):
        (loss_of(model, batch) / steps if steps > 1 else loss_of(model, batch)).backward()
        if number % steps == 0:
            nn.utils.clip_grad_norm_(model.parameters(), CLIP)
            optimizer.step()
            optimizer.zero_grad()
            after()


def trainer_of(model: nn.Module, loss_fn: Any = CROSS_ENTROPY, steps: int = 1) -> Any:
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    return disttrain.create_supervised_trainer(
        model, optimizer, loss_fn, gradient_accumulation_steps=steps, max_grad_norm=CLIP
    )


def train_with_ignite(model: nn.Module) -> None:
    from ignite.engine import create_supervised_trainer

    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    optimizer.register_step_pre_hook(lambda *_: [nn.utils.clip_grad_norm_(model.parameters(), CLIP), None][1])
    create_supervised_trainer(model, optimizer, CROSS_ENTROPY, device=DEVICE).run(PAIRS)


def watch(model: nn.Module) -> None:
    with tempfile.TemporaryDirectory() as folder, TensorboardLogger(folder) as logger:
        logger.watch(trainer := trainer_of(model))
        trainer.run(PAIRS)


def average(model: nn.Module) -> None:
    EMAHandler(model, momentum=0.01).attach(trainer := trainer_of(model))
    trainer.run(PAIRS)


def average_by_hand(model: nn.Module) -> None:
    averaged = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.99))
    by_hand(model, after=lambda: averaged.update_parameters(model))


def evaluate(model: nn.Module, metrics: Callable[[], dict[str, Any]], data: Any = PAIRS) -> None:
    disttrain.create_supervised_evaluator(model, metrics()).run(data)


def evaluate_with_ignite(model: nn.Module) -> None:
    from ignite import engine, metrics

    chosen = {"loss": metrics.Loss(CROSS_ENTROPY), "accuracy": metrics.Accuracy()}
    engine.create_supervised_evaluator(model, chosen, device=DEVICE).run(PAIRS)


def their_accuracy() -> Any:
    import torchmetrics

    return torchmetrics.Accuracy("multiclass", num_classes=10).to(DEVICE)


@torch.no_grad()
def update_by_hand(model: nn.Module) -> None:
    metric = their_accuracy()
    for x, y in PAIRS:
        metric.update(model(x.to(DEVICE)), y.to(DEVICE))
    metric.compute()


@torch.no_grad()
def predict_by_hand(model: nn.Module) -> list[Tensor]:
    return [row for x, _ in PAIRS for row in model(x.to(DEVICE)).cpu()]


@torch.no_grad()
def own_loss_by_hand(model: nn.Module) -> float:
    return sum(loss_of(model.eval(), batch).item() for batch in TEXTS[: 24 * SCALE])


@contextmanager
def files() -> Iterator[dict[str, tuple[Callable[[], Any], Work, Work]]]:
    """The rows that read or write weights, of 55M and of 9.5M parameters."""
    with tempfile.TemporaryDirectory() as folder:

        @functools.cache
        def saved() -> str:
            llama(512, 12, 14_000).save_pretrained(f"{folder}/llama")
            return f"{folder}/llama"

        def load(name: str) -> None:
            with disttrain.empty_weights():
                model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(name))
            disttrain.create_supervised_trainer(model, torch.optim.SGD(model.parameters()), weights=name)

        def load_with_transformers(name: str) -> None:
            # It maps the file, and reads it only when the weights are first written to or moved.
            for parameter in transformers.AutoModelForCausalLM.from_pretrained(name).parameters():
                parameter.data = parameter.data.to(DEVICE, copy=True)

        def save_by_hand(trainer: Any) -> None:
            save_file(trainer.model.state_dict(), f"{folder}/plain.safetensors")
            with open(f"{folder}/plain.safetensors") as file:
                os.fsync(file.fileno())

        yield {
            "`empty_weights` and `weights=`|`from_pretrained`": (saved, load, load_with_transformers),
            "`export_weights`|`save_file` and `fsync`": (
                functools.cache(lambda: trainer_of(blocks())),
                lambda trainer: export_weights(trainer, f"{folder}/ours.safetensors"),
                save_by_hand,
            ),
        }


def in_a_function(y_pred: Tensor, y: Tensor) -> Tensor:
    return nn.functional.cross_entropy(y_pred, y, ignore_index=0)


accumulating, few = functools.partial(by_hand, steps=4), PAIRS[: 40 * SCALE]
ROWS: dict[str, tuple[Callable[[], Any], Work, Work]] = {
    "Training|Ignite": (mlp, lambda model: trainer_of(model).run(PAIRS), train_with_ignite),
    "Accumulating 4 batches|A loop": (mlp, lambda model: trainer_of(model, steps=4).run(PAIRS), accumulating),
    "The same with a traced loss|A loop": (mlp, lambda m: trainer_of(m, in_a_function, 4).run(PAIRS), accumulating),
    "`watch`|A loop without logs": (mlp, watch, by_hand),
    "`EMAHandler`|A loop with `AveragedModel`": (mlp, average, average_by_hand),
    "BatchNorm|A loop": (normalised, lambda model: trainer_of(model).run(PAIRS), by_hand),
    "1,200 tensors|A loop": (many_tensors, lambda m: trainer_of(m).run(few), functools.partial(by_hand, data=few)),
    "Evaluating `Loss` and `Accuracy`|Ignite": (
        mlp,
        functools.partial(evaluate, metrics=lambda: {"loss": Loss(CROSS_ENTROPY), "accuracy": Accuracy()}),
        evaluate_with_ignite,
    ),
    "Evaluating with torchmetrics|A loop": (
        mlp,
        functools.partial(evaluate, metrics=lambda: {"accuracy": their_accuracy()}),
        update_by_hand,
    ),
    "`predict`|A loop": (mlp, lambda model: disttrain.predict(model, PAIRS), predict_by_hand),
    "A Llama's own loss, training|A loop": (
        llama,
        lambda model: trainer_of(model, None, 4).run(TEXTS),
        functools.partial(accumulating, data=TEXTS),
    ),
    "A Llama's own loss, evaluating|A loop": (
        llama,
        functools.partial(evaluate, metrics=lambda: {"loss": Loss()}, data=TEXTS[: 24 * SCALE]),
        own_loss_by_hand,
    ),
}


def seconds_of(make: Callable[[], Any], work: Work) -> float:
    subject = make()
    # Otherwise a full collection, which takes longer than some rows, would fall to either contender by chance.
    gc.collect()
    return timed(functools.partial(work, subject.to(DEVICE) if isinstance(subject, nn.Module) else subject))()


def main(words: list[str]) -> None:
    transformers.logging.disable_progress_bar()
    table = []
    with files() as more:
        for name, (make, *works) in (ROWS | more).items():
            if not words or any(word in name for word in words):
                contenders = {str(n): functools.partial(seconds_of, make, work) for n, work in enumerate(works)}
                ours, peer = interleave(contenders, ROUNDS).values()
                table.append((*name.split("|"), milliseconds(ours), milliseconds(peer), ratio(ours, peer)))
    print_table("Features", ("Work", "Against", "Our ms", "Its ms", "Times its time"), table)


if __name__ == "__main__":
    main(sys.argv[1:])
