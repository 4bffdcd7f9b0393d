"""What one run asks of the recorder, and what it leaves for the comparison."""

from dataclasses import dataclass, field

from torch import Tensor

from disttrain.wording import counted

# By parameter name.
Sketches = dict[str, Tensor]

# Some reasons why there is no plain check.
SWITCHED_OFF = "it was switched off"
NOT_ONE_PROCESS = "the reference is not one process"
RANDOM = "the model or the loss draws random numbers other than torch's dropout, or changes with every call"
DEPENDS_ON_THE_BATCH = "a sample's loss depends on its batch or its padding, and the batches' outputs cannot be joined"


@dataclass
class AddedWindow:
    """The data of an update that verify adds after the script's."""

    # "short" or "uneven".
    kind: str
    # Pickles, since only a process that runs the script can open them. Each is a list of samples, or a whole batch.
    batches: list[bytes]
    collated: bool
    # Of each batch, in samples. 0 where that is unknown.
    sizes: list[int]


@dataclass
class Request:
    """What the command asks of one run."""

    updates: int
    plain_check: bool = False
    # Whether to cut windows from the script's data, and add their updates.
    add_windows: bool = False
    # The rest makes a reference run match the run before it.
    global_batches: int | None = None
    batch_size: int | None = None
    max_grad_norm: float | None = None
    windows: list[AddedWindow] = field(default_factory=list)
    # Whether to run each window as one batch, as BatchNorm that spans the ranks saw it.
    joins_windows: bool = False
    # Whether this run is for the plain check alone.
    isolates: bool = False


@dataclass
class Batch:
    """What is recorded of one micro-batch."""

    rank: int
    position: int
    # Of its input and target.
    checksum: int
    # One for each of the data set's samples; None if those are not known.
    sample_checksums: list[int] | None
    # One for each row of its tensors, and the rows' shapes, which vary where batches are padded.
    row_checksums: list[int]
    shapes: str
    # How many samples it can be said to have, the likeliest first. Empty if only the trainer has an opinion.
    sizes: list[int]
    # The trainer's numbers.
    samples: int
    loss: float


@dataclass
class Gradient:
    """A window's loss and gradients in plain PyTorch."""

    loss: float
    sketches: Sketches
    # If the batches were joined: their numbers of samples, for each axis that passed for the samples'.
    sizes: list[tuple[int, ...]]
    # Whether a sample's loss depends on its batch, as with BatchNorm or unmasked padding.
    depends_on_the_batch: bool = False
    # Why it may differ from a right update's, if it may.
    doubt: str | None = None


@dataclass
class Update:
    """What is recorded of one update."""

    # The kind of window, if verify added it.
    added: str | None
    data_pass: int
    batches: list[Batch]
    # As `state` had them.
    samples: int
    loss: float
    skip_reason: str | None
    learning_rates: list[float]
    # As the backward passes left them, and after the script's handlers.
    raw_gradients: Sketches
    gradients: Sketches
    # Right before and right after the step; and after the script's handlers.
    weights_before_step: Sketches
    weights_after_step: Sketches
    weights: Sketches
    # Each element's change times the size of its gradient. Adam takes full steps on gradients that
    # are only rounding noise, and no two layouts share that noise.
    changes: Sketches
    # How far rounding the weights alone can move each of `changes`.
    resolutions: dict[str, float]
    # Parameters whose copies on different ranks are no longer equal.
    drifted: list[str]
    # The first rank's; and how far each is from its initial value, on the rank where that is farthest.
    buffers: Sketches
    buffer_changes: dict[str, float]
    # The window in plain PyTorch, or why it could not be run so.
    plain: Gradient | str

    @property
    def true_samples(self) -> int | None:
        """verify's own count of the samples. None where only the trainer has one."""
        if not all(batch.sizes for batch in self.batches):
            return None
        # Where several numbers are defensible, the trainer may choose among them.
        return sum(batch.samples if batch.samples in batch.sizes else batch.sizes[0] for batch in self.batches)

    def batches_shared_with(self, other: "Update") -> list[tuple[Batch, Batch]]:
        by_content = {batch.checksum: batch for batch in other.batches}
        return [(batch, by_content[batch.checksum]) for batch in self.batches if batch.checksum in by_content]

    def has_the_batches_of(self, other: "Update") -> bool:
        return len(self.batches_shared_with(other)) == len(self.batches)


@dataclass
class RunRecord:
    backend: str
    ranks: int
    device: str
    threads: int
    # What the launcher asked for, and the coarser of that and the weights' own type.
    mixed_precision: str
    precision: str
    global_batches: int
    batch_size: int | None
    # What the script or the config file asked for.
    global_batch_size: int | None
    drops_last_window: bool
    drops_last_batch: bool
    # A clip limit that came from the config file, which a reference run would lack.
    file_max_grad_norm: float | None
    batch_norms: list[str]
    shapes: dict[str, tuple[int, ...]]
    # Of the model and the loss, when the first update began.
    initial_weights: Sketches
    # The messages of the DisttrainWarnings.
    warnings: list[str]
    # The script's, and then the added ones.
    updates: list[Update] = field(default_factory=list)
    # How long the script's updates took.
    seconds: float = 0.0
    # Those to be added, or why none could be cut.
    windows: list[AddedWindow] | str = "none was asked for"
    # How the run failed in the first of `windows` that has no update.
    failure: str | None = None
    # Whether BatchNorm saw each window whole: across the ranks, or since the reference joined its batches.
    normalises_whole_windows: bool = False
    # Whether all of `batch_norms` span the ranks.
    spans_batch_norms: bool = False
    widens_muon: bool = False
    is_balanced: bool = False

    @property
    def script_updates(self) -> list[Update]:
        return [update for update in self.updates if not update.added]

    def request_for_reference(self, updates: int, plain_check: bool, isolates: bool = False) -> Request:
        return Request(
            updates,
            plain_check,
            global_batches=self.global_batches,
            batch_size=self.batch_size,
            max_grad_norm=self.file_max_grad_norm,
            windows=[] if isinstance(self.windows, str) else self.windows,
            joins_windows=self.normalises_whole_windows and not isolates,
            isolates=isolates,
        )

    def describe(self) -> str:
        size = self.global_batches * self.batch_size if self.batch_size else f"of {self.global_batches} batches"
        ranks = counted(self.ranks, "rank")
        return f"{self.backend}, {ranks}, {self.device}, {self.precision}, global batch {size}"
