"""Checks that an update has the number of samples that the script asks for, and that the batches show theirs."""

from disttrain.data.sizes import STATE_THE_SIZE
from disttrain.events import InnerEvents
from disttrain.supervised import Trainer


class BatchSizeCheck:
    def attach(self, trainer: Trainer) -> None:
        trainer.add_event_handler(InnerEvents.PREPARED | InnerEvents.DATA_CHANGED, self._forget)
        trainer.add_event_handler(InnerEvents.WINDOW_READ, self._check)

    def _forget(self) -> None:
        # The pass in which the latest window was short of samples, and how many it had.
        self._short: tuple[int, int] | None = None

    def _check(self, trainer: Trainer) -> None:
        window, objective, checks = trainer.window, trainer.step.objective, trainer.step.checks
        source, wanted = trainer.iterator.source, trainer.options.global_batch_size
        goes_by_sizes = wanted is not None and not source.states_batch_size
        if not window.sizes_are_known:
            is_counted = window.global_batches > 1 and objective.is_declared
            weighs_by_sizes = is_counted and objective.counter.counts_samples(window.local_batches[0].y)
            if goes_by_sizes or weighs_by_sizes:
                use = "global_batch_size depends on that" if goes_by_sizes else "that is their weight in an update"
                checks.stop(
                    "batch_size", f"The batches do not show how many samples they hold, and {use}. {STATE_THE_SIZE}"
                )
        if wanted is None:
            return
        if objective.adapter.size_fn is not None and window.global_samples > wanted:
            checks.stop(
                "batch_size",
                f"global_batch_size is {wanted}, but by size_fn an update has {window.global_samples} samples. size_fn "
                "must count what the loader's batch_size counts. For a loss that averages over tokens, pass count_fn.",
            )
        found = None
        if source.batch_size == 1 and window.global_samples > wanted and source.states_batch_size:
            found = window.global_samples  # Each item of the data set is a whole batch.
        elif window.collated_samples > wanted:
            found = window.collated_samples
        elif goes_by_sizes and self._short is not None and self._short[0] == window.data_pass:
            found = self._short[1]  # Only now is it clear that the short window was not the last.
        self._short = (window.data_pass, window.collated_samples) if window.collated_samples < wanted else None
        if found is not None:
            # A smaller update, as when a damaged sample was dropped, is the same on any layout and does no harm.
            (checks.stop if found > wanted else checks.warn)(
                "batch_size",
                f"global_batch_size is {wanted}, but an update has {found} samples, since the batches are not all of "
                f"size {source.batch_size}. Pass gradient_accumulation_steps instead, or make batches of one size.",
            )
