"""Which modules are in training mode."""

from collections.abc import Mapping

from torch import nn


class Modes:
    """The trainer turns a model in eval mode to training mode, but for the modules that trained in eval mode."""

    def __init__(self, model: nn.Module, modules: Mapping[str, nn.Module]) -> None:
        self._model, self._modules = model, modules
        self.at_start: list[str] = []
        self._in_last_window: list[str] = []

    def start_run(self) -> None:
        """Enter training mode before the first handler, so that a handler's `bn.eval()` has the last word."""
        self._in_last_window = []
        self.train()
        self.at_start = self._in_last_window = self._in_eval_mode()

    def train(self) -> None:
        """Undo a `model.eval()`."""
        if self._model.training:
            return
        kept = [self._modules[name] for name in self._in_last_window if name and not self._modules[name].training]
        self._model.train()
        for module in kept:
            module.training = False

    def begin_window(self) -> None:
        self.train()
        self._in_last_window = self._in_eval_mode()

    def trained(self) -> set[str]:
        """The modules that were in training mode in the last window."""
        return self._modules.keys() - self._in_last_window

    def changed_in_run(self) -> dict[str, bool]:
        """The modes that a checkpoint must keep, since the handler that set them may not fire after a resume."""
        now = set(self._in_last_window)
        return {name: name not in now for name in sorted(now.symmetric_difference(self.at_start))}

    def undo_changes(self) -> None:
        at_start = set(self.at_start)
        self.load({name: name not in at_start for name in self._modules})

    def load(self, changed: dict[str, bool]) -> None:
        for name in changed.keys() & self._modules.keys():
            self._modules[name].training = changed[name]
        self._in_last_window = self._in_eval_mode()

    def _in_eval_mode(self) -> list[str]:
        return [name for name, module in self._modules.items() if not module.training]
