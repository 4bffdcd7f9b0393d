"""The check "data": all ranks have the same data, and a resumed run has that of its checkpoint."""

import dataclasses

from disttrain.data.fingerprints import Contents, Fingerprint, are_alike, differ
from disttrain.data.resuming import StoredPosition
from disttrain.data.sources import Source
from disttrain.errors import CheckpointError, RankMismatchError
from disttrain.runtime import comm
from disttrain.runtime.checks import Checks

SHARE_THE_DATA = "Give every rank the same data in the same order, or pass disttrain.sharded(data) if each has its own."
_KEEP_THE_DATA = (
    "Use the same data: seed whatever splits or generates it, and keep what a handler changes in to_save. Or start a "
    "new run from the weights with disttrain.checkpoint.load_weights."
)


class DataCheck:
    """Compares the source's fingerprint with other ranks' and with a checkpoint's. All ranks compare together."""

    def __init__(self, source: Source, checks: Checks) -> None:
        self._source, self._checks = source, checks
        # The data set's length when the pass began, and its columns as the script made them.
        self._samples: int | None = None
        self._initial_columns: Contents | None = None

    def note_initial_columns(self) -> None:
        self._initial_columns = self._initial_columns or self._source.fingerprint().columns

    def fingerprint(self) -> Fingerprint:
        found = self._source.fingerprint()
        is_static = are_alike(found.columns, self._initial_columns)
        return dataclasses.replace(found, samples=self._samples, is_static=is_static)

    def agree_on_length(self) -> tuple[int | None, int | None]:
        """Return the positions in a pass, and those up to which every rank has a batch of full size."""
        source = self._source
        description = source.describe() if source.shared and comm.world.size > 1 else "its own share"
        length, self._samples = source.length(), source.sample_count()
        full = length - 1 if length and source.ends_short() else length
        everyone = comm.gather_objects("compare the data", (description, length, full))
        descriptions, lengths, fulls = zip(*everyone, strict=True)
        if len(set(descriptions)) > 1 or (source.shared and len(set(lengths)) > 1):
            found = descriptions if len(set(descriptions)) > 1 else [f"{n} batches" for n in lengths]
            raise RankMismatchError(f"The ranks have different data ({comm.describe_ranks(found)}). {SHARE_THE_DATA}")
        if None in lengths:
            return None, None
        return max(lengths) * source.shards, min(fulls) * source.shards

    def compare_ranks(self) -> None:
        if not self._source.shared or comm.world.size == 1 or not self._checks.is_on("data"):
            return
        own = self._source.fingerprint(for_other_ranks=True)
        difference = comm.broadcast_object("compare the samples", own).compare(own)
        if kind := next(filter(None, comm.gather_objects("compare the samples", difference.samples)), None):
            self._checks.stop(
                "data",
                f"The ranks' {kind} has the same size but other samples, as after a split or a shuffle without a "
                "seed. Samples that one rank has set aside would be trained on by another. Seed it alike on all "
                "ranks, as with random_split(..., generator=torch.Generator().manual_seed(0)), or pass "
                "disttrain.sharded(data) if each has its own share.",
                RankMismatchError,
            )

    def compare_size(self, stored: StoredPosition, stated_length: int | None) -> None:
        """Raise if a pass that is resumed has another size now."""
        sizes = {
            "batches": (stored.stated_length, stated_length),
            "samples": (stored.fingerprint.samples, self._samples),
        }
        with comm.failing_together("compare the data with the checkpoint's", CheckpointError):
            for unit, (then, now) in sizes.items():
                if differ(then, now):
                    raise CheckpointError(
                        f"The checkpoint was saved within an epoch of {then} {unit}, but the data now has {now}. Use "
                        "the same data, or load only the weights. If a handler changes the data, keep that in to_save."
                    )

    def compare_resumed(self, stored: StoredPosition | None, data_pass: int, was_finished: bool) -> None:
        """Compare the data with the checkpoint's, once the run's first batches have been read."""
        fault, self._source.fault, has_changed = self._source.fault, None, False
        if stored is not None and not fault:
            then, now = stored.fingerprint, self.fingerprint()
            difference = then.compare(now)
            if not stored.is_within_a_pass or stored.data_pass != data_pass:
                # Data may grow or follow the epoch, and a finished run may go on with other data, but no other split.
                kind = difference.samples if then.is_static and now.is_static else None
                if kind is not None and (kind.startswith("Subset") or not was_finished):
                    fault = f"The checkpoint was trained on a {kind} of the same size, but with other samples. "
                    fault += _KEEP_THE_DATA
                has_changed = difference.size or difference.samples is not None
            elif difference.order:
                fault = (
                    "The checkpoint was saved within an epoch that had another order, so some samples would be "
                    "repeated and others lost. Use the same sampler and `shuffle`. A sampler with a generator of its "
                    "own must seed it in set_epoch."
                )
            elif any(difference):
                fault = f"The checkpoint was saved within an epoch of other data. {_KEEP_THE_DATA}"
        faults, changes = zip(*comm.gather_objects("check the data", (fault, has_changed)), strict=True)
        if found := next(filter(None, faults), None):
            self._checks.stop("data", found, CheckpointError)
        if any(changes):
            comm.announce("this epoch's data differs from that of the checkpoint's last epoch")

    def differs_unread(self, stored: StoredPosition | None) -> bool:
        """Whether the data is other than the checkpoint's, in a resumed run that has read none of it."""
        is_other = False
        if stored is not None and stored.fingerprint.is_static is not False:
            if stored.fingerprint.first_batch.whole is not None:
                self._source.peek(stored.data_pass)
            is_other = any(stored.fingerprint.compare(self.fingerprint())._replace(order=False))
        return any(comm.gather_objects("compare the data with the checkpoint's", is_other))
