"""On the same layout, a resumed run is the unbroken one, bit for bit."""

import math

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, IterableDataset

from disttrain import Engine, Events, create_supervised_trainer, sharded
from disttrain.compat import torch_versions
from disttrain.handlers import Checkpoint, TensorboardLogger
from tests.layouts import (
    BF16,
    CPU,
    DDP,
    DEVICES,
    DEVICES_FP16,
    EVERY,
    FP16,
    FSDP,
    FSDP1,
    MAIN,
    MAIN_DEVICES,
    ZERO2,
    ZERO3,
)
from tests.ranks import on_ranks
from tests.resuming import UPDATES, Crash, Run, Tied, adamw, assert_identical, assert_same_tensors, names_in
from tests.support import Net, loader_of, ragged_data, record, sgd, toy_batches, toy_trainer, weights_of

pytestmark = pytest.mark.per_backend


def check_resume(folder, after=4, prepare=lambda run: None, **options):
    """`model`, if given, is a function of a seed."""

    def build(folder, seed):
        run = Run(folder, seed=seed, **options | ({"model": options["model"](seed)} if "model" in options else {}))
        prepare(run)
        return run

    expected = build(None, 0).finish()
    build(folder, 0).crash_after(after)
    resumed = build(folder, 1)
    assert_identical(resumed.finish(), expected)
    assert resumed.updates == list(range(after + 1, UPDATES + 1))
    return resumed


@pytest.mark.contract
@on_ranks(EVERY + BF16 + DEVICES)
def test_a_resumed_run_ends_on_the_same_bits(ranks):
    resumed = check_resume(ranks.tmp, event=Events.ITERATION_COMPLETED(every=4))
    assert ranks.rank or f"resumed from {ranks.tmp}/update-00000004-epoch-0002" in ranks.stdout.getvalue()
    assert resumed.model.second.weight is resumed.model.first.weight


@on_ranks([DDP])
def test_a_metric_of_the_epoch_under_way_counts_each_batch_once(ranks):
    check_resume(ranks.tmp, after=UPDATES - 2)


@pytest.mark.contract
@on_ranks(FP16 + DEVICES_FP16)
def test_the_loss_scale_resumes(ranks):
    def overflow_in_update_2(run):
        @run.trainer.on(Events.LOSS_COMPUTED(once=2))
        def overflow(engine):
            engine.state.micro_batch.loss.register_hook(lambda gradient: gradient * math.inf)

    resumed = check_resume(ranks.tmp, prepare=overflow_in_update_2, event=Events.ITERATION_COMPLETED(every=4))
    assert resumed.trainer.state.skipped_updates >= 1
    assert resumed.trainer.backend.loss_scale.state()[1] > 0


@on_ranks([layout for layout in FP16 if layout.is_zero])
def test_an_overflow_that_deepspeed_has_forgiven_counts_after_a_resume(ranks):
    scales = []

    def overflow_in_updates_4_and_5(run):
        run.trainer.on(Events.STARTED)(lambda engine: scales.append([]))
        run.trainer.on(Events.ITERATION_STARTED(once=1))(lambda engine: engine.backend.loss_scale.load(256.0, 0))
        run.trainer.on(Events.ITERATION_COMPLETED)(
            lambda engine: scales[-1].append(engine.backend.loss_scale.state()[0])
        )

        @run.trainer.on(Events.LOSS_COMPUTED)
        def overflow(engine):
            if engine.state.iteration in (4, 5):
                engine.state.micro_batch.loss.register_hook(lambda gradient: gradient * math.inf)

    check_resume(ranks.tmp, prepare=overflow_in_updates_4_and_5, event=Events.ITERATION_COMPLETED(every=4))
    unbroken, _, resumed = scales
    assert unbroken[:5] == [256.0] * 4 + [128.0]
    assert resumed == unbroken[4:]


@pytest.mark.slow
@on_ranks(MAIN)
def test_every_point_between_updates_resumes_and_saving_changes_nothing(ranks):
    expected = Run().finish()
    events = Events.STARTED | Events.EPOCH_STARTED | Events.ITERATION_COMPLETED | Events.EPOCH_COMPLETED
    assert_identical(Run(ranks.tmp / "all", events, keep_last=None, background=True).finish(), expected)
    names = names_in(ranks.tmp / "all")
    assert len(names) == 1 + 3 + UPDATES + 3
    # On several ranks: before any step, and the three points that follow an epoch's last update.
    for name in names if ranks.size == 1 else [names[0], *names[4:7]]:
        # The checkpoint's seed wins, unless that run has finished.
        seed = {} if int(name.split("-")[1]) == UPDATES else {"seed": 1}
        resumed = Run(ranks.tmp / name, Events.COMPLETED, **seed, resume=ranks.tmp / "all" / name)
        assert_identical(resumed.finish(), expected)
        assert resumed.updates == list(range(int(name.split("-")[1]) + 1, UPDATES + 1))


@pytest.mark.slow
@on_ranks([CPU, DDP])
def test_loader_workers_resume_beside_background_saves(ranks):
    check_resume(ranks.tmp, workers=2, background=True, event=Events.ITERATION_COMPLETED | Events.EPOCH_COMPLETED)


@on_ranks(MAIN)
def test_skipped_samples_are_not_loaded(ranks):
    Run(ranks.tmp).crash_after(8)
    resumed = Run(ranks.tmp)
    resumed.finish()
    assert sum(ranks.gather(len(resumed.data.loaded))) == 51 - 48


OPTIMIZERS = {
    "momentum": lambda model: sgd(model, 0.1, momentum=0.9),
    "adagrad": lambda model: torch.optim.Adagrad(sgd(model).param_groups[0]["params"], 0.1, lr_decay=0.1),
    "nadam": lambda model: torch.optim.NAdam(sgd(model).param_groups[0]["params"], 0.01),
}


@on_ranks([CPU, FSDP, FSDP1, ZERO2, ZERO3, *MAIN_DEVICES], name=list(OPTIMIZERS))
def test_other_optimizers_resume(ranks, name):
    def cosine(optimizer, total):
        return lr_scheduler.CosineAnnealingLR(optimizer, total)

    options = {"trainer_options": {"lr_scheduler": cosine}, "event": Events.ITERATION_COMPLETED(once=4)}
    check_resume(ranks.tmp, make_optimizer=OPTIMIZERS[name], **options)


# torch 2.9's SequentialLR cannot take a tensor, and tests/test_other_stacks.py expects our error there.
RATE = torch.tensor if torch_versions.release() > (2, 9) else float


@pytest.mark.parametrize(
    ("make_optimizer", "scheduler"),
    [
        (lambda m: torch.optim.Adafactor(m.parameters()), lambda o, n: lr_scheduler.MultiStepLR(o, [2, 6, 6])),
        (
            lambda m: torch.optim.Adam(m.parameters(), lr=RATE(0.01), amsgrad=True),
            lambda o, n: lr_scheduler.SequentialLR(
                o, [lr_scheduler.LinearLR(o, total_iters=3), lr_scheduler.LambdaLR(o, lambda k: 0.8**k)], [3]
            ),
        ),
        (lambda m: torch.optim.AdamW(m.parameters(), fused=True), lambda o, n: lr_scheduler.CyclicLR(o, 0.01, 0.1, 3)),
    ],
)
def test_unusual_optimizer_and_scheduler_state_resumes(tmp_path, make_optimizer, scheduler):
    check_resume(tmp_path, make_optimizer=make_optimizer, trainer_options={"lr_scheduler": scheduler})


class Normalized(Net):
    """Running statistics, weights in an unusual memory order, and extra state."""

    def __init__(self, seed, memory_format=torch.contiguous_format):
        super().__init__(seed=seed)
        self.conv, self.norm = nn.Conv2d(2, 2, 3, padding=1).to(memory_format=memory_format), nn.BatchNorm2d(2)
        self.note = {"seed": seed}

    def forward(self, x):
        return super().forward(self.norm(self.conv(x.unflatten(1, (2, 2)))).reshape(x.shape))

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state


@on_ranks([*MAIN, FSDP1, ZERO3, *MAIN_DEVICES])
def test_buffers_and_extra_state_resume(ranks):
    order = torch.channels_last
    unbroken = Run(model=Normalized(0, order))
    unbroken.finish()
    Run(ranks.tmp, Events.ITERATION_COMPLETED(once=4), model=Normalized(0, order)).crash_after(4)
    resumed = Run(ranks.tmp, Events.COMPLETED, model=Normalized(1, order))
    resumed.finish()
    assert_same_tensors(weights_of(resumed.trainer), weights_of(unbroken.trainer))
    assert_same_tensors(dict(resumed.model.named_buffers()), dict(unbroken.model.named_buffers()))
    assert resumed.model.note == {"seed": 0}


@on_ranks([CPU, DDP, FSDP], new_group=[False, True])
def test_a_layer_unfrozen_before_the_save_stays_unfrozen(ranks, new_group):
    def frozen_head(seed):
        model = Tied(seed=seed)
        model.head.requires_grad_(False)
        return model

    def unfreeze_in_update_2(run):
        @run.trainer.on(Events.ITERATION_STARTED(once=2))
        def unfreeze(engine):
            run.model.head.requires_grad_(True)
            if new_group:
                engine.optimizer.add_param_group({"params": run.model.head.parameters(), "lr": 0.1})

    resumed = check_resume(
        ranks.tmp,
        prepare=unfreeze_in_update_2,
        model=frozen_head,
        make_optimizer=adamw if new_group else lambda model: torch.optim.AdamW(model.parameters()),
        trainer_options={"lr_scheduler": None},
    )
    assert not torch.equal(resumed.trainer.weights.full("head.bias"), frozen_head(0).head.bias)


class Stream(IterableDataset):
    """Notes how many samples it made."""

    def __init__(self, part=slice(None)):
        self.samples, self.made = list(zip(*ragged_data(), strict=True))[part], 0

    def __iter__(self):
        for x, y in self.samples:
            self.made += 1
            yield x + torch.rand(()), y


class StatefulStream(Stream):
    position = 0

    def __iter__(self):
        while self.position < len(self.samples):
            x, y = self.samples[self.position]
            self.position, self.made = self.position + 1, self.made + 1
            yield x + torch.rand(()), y
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


@on_ranks([CPU, DDP], kind=[Stream, StatefulStream], own_share=[False, True])
def test_streams_resume(ranks, kind, own_share):
    def train(folder, event=Events.COMPLETED, **options):
        stream = kind(slice(ranks.rank, None, ranks.size) if own_share else slice(None))
        loader, model = DataLoader(stream, batch_size=2), Net()
        trainer = create_supervised_trainer(model, adamw(model), nn.CrossEntropyLoss(), global_batch_size=24, seed=0)
        Checkpoint(ranks.tmp / folder, None, **options).attach(trainer, event)
        trainer.run(sharded(loader) if own_share else loader, max_epochs=2)
        return weights_of(trainer), stream

    expected, _ = train("all", Events.ITERATION_COMPLETED | Events.EPOCH_COMPLETED)
    for name in names_in(ranks.tmp / "all"):
        weights, stream = train(name, resume=ranks.tmp / "all" / name)
        assert_same_tensors(weights, expected)
        if kind is StatefulStream and name == "update-00000005-epoch-0002":
            # Three samples are left, and one batch is read again. Ranks also compare a stream's first batches.
            assert stream.made <= 5 + (16 if ranks.size > 1 and not own_share else 0)


@on_ranks([CPU, DDP])
def test_epochs_of_a_fixed_length_resume(ranks):
    def train(folder, event=Events.COMPLETED, **options):
        model = Net()
        trainer = create_supervised_trainer(model, adamw(model), nn.CrossEntropyLoss(), global_batch_size=24, seed=0)
        Checkpoint(ranks.tmp / folder, None, **options).attach(trainer, event)
        state = trainer.run(loader_of(*ragged_data(), shuffle=True), max_iters=7, epoch_length=2)
        assert (state.iteration, state.epoch) == (7, 4)
        return weights_of(trainer)

    expected = train("all", Events.ITERATION_COMPLETED | Events.EPOCH_COMPLETED)
    for name in names_in(ranks.tmp / "all"):
        assert_same_tensors(train(name, resume=ranks.tmp / "all" / name), expected)


@on_ranks([CPU, FSDP])
def test_tensorboard_shows_each_step_once(ranks):
    def train(crash_at=None):
        trainer = toy_trainer(gradient_accumulation_steps=1)
        Checkpoint(ranks.tmp / "checkpoints").attach(trainer, Events.ITERATION_COMPLETED(every=10))

        @trainer.on(Events.ITERATION_STARTED)
        def crash(engine):
            if engine.state.iteration == crash_at:
                raise Crash

        with TensorboardLogger(ranks.tmp / "logs") as logger:
            logger.watch(trainer, norms_every=1)
            trainer.run(toy_batches(*[[1]] * 20 * ranks.size))

    with pytest.raises(Crash):
        train(crash_at=16)
    train()
    logs = EventAccumulator(str(ranks.tmp / "logs")).Reload()
    for tag in ("train/loss", "grads_norm/w"):
        assert [event.step for event in logs.Scalars(tag)] == list(range(1, 21))


def test_a_finished_run_trains_no_further_until_its_limit_rises(tmp_path):
    def train(max_epochs):
        trainer = toy_trainer()
        Checkpoint(tmp_path).attach(trainer, Events.ITERATION_COMPLETED(every=5) | Events.COMPLETED)
        updates = record(trainer, "iteration")
        trainer.run(toy_batches([1], [2], [3]), max_epochs=max_epochs)
        return updates, trainer.model.w.item()

    assert train(2) == ([1, 2, 3, 4, 5, 6], -12)
    assert train(2) == ([], -12)
    assert train(3) == ([7, 8, 9], -18)


def test_a_trainer_that_runs_on_is_not_set_back_but_one_that_failed_is(tmp_path):
    trainer, data = toy_trainer(), toy_batches([1], [2], [3])
    Checkpoint(tmp_path).attach(trainer, Events.ITERATION_COMPLETED(every=2))
    updates = record(trainer, "iteration")
    trainer.run(data, max_epochs=1)
    with trainer.add_event_handler(Events.GRADIENTS_COMPUTED(once=6), lambda: 1 / 0), pytest.raises(ZeroDivisionError):
        trainer.run(data, max_epochs=3)
    trainer.run(data, max_epochs=3)
    assert updates == [1, 2, 3, 4, 5, 5, 6, 7, 8, 9] and trainer.model.w.item() == -18


@pytest.mark.parametrize("order", [("often", "rarely"), ("rarely", "often")])
def test_of_two_folders_the_one_that_is_further_counts(tmp_path, order):
    def train(max_iters):
        trainer = toy_trainer()
        for name in order:
            Checkpoint(tmp_path / name).attach(trainer, Events.ITERATION_COMPLETED(every=2 if name == "often" else 5))
        updates = record(trainer, "iteration")
        trainer.run(toy_batches([1]), max_iters=max_iters)
        return updates

    train(8)
    assert train(10) == [9, 10]


def test_a_second_checkpoint_for_the_same_folder_replaces_the_first(tmp_path):
    trainer = toy_trainer()
    for max_iters, every in ((3, 1), (8, 4)):
        Checkpoint(tmp_path, None, resume=False).attach(trainer, Events.ITERATION_COMPLETED(every=every))
        trainer.run(toy_batches([1]), max_iters=max_iters)
    assert [int(name.split("-")[1]) for name in names_in(tmp_path)] == [1, 2, 3, 4, 8]


def test_a_plain_engine_resumes_with_its_own_objects(tmp_path):
    def train(folder, seed, max_iters):
        model = Net(seed=seed)
        optimizer = adamw(model)

        def step(engine, batch):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch[0]), batch[1]).backward()
            optimizer.step()

        engine = Engine(step, seed=seed)
        Checkpoint(tmp_path / folder, to_save={"model": model, "optimizer": optimizer}).attach(engine)
        engine.run(loader_of(*ragged_data(), shuffle=True), max_iters=max_iters)
        return model.state_dict()

    train("broken", 0, 3)
    assert_same_tensors(train("broken", 1, 6), train("unbroken", 0, 6))
