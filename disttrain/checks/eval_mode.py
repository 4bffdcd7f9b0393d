"""Advises of a trainable part of the model that the script has left in eval mode."""

from collections.abc import Iterable, Mapping

from torch import nn

from disttrain.supervised import Trainer


def check(trainer: Trainer) -> None:
    modules, at_start = trainer.backend.info.modules, trainer.backend.modes.at_start
    # A mode that a handler set was chosen.
    left = {name for name in at_start if not modules[name].training}
    for name in at_start:
        if not name or name not in left or name.rpartition(".")[0] in left or _is_set_by_a_parent(name, modules):
            continue
        is_trainable = any(parameter.requires_grad for parameter in modules[name].parameters())
        if is_trainable and (effect := _effect_of_eval_mode(modules[name])):
            trainer.step.checks.warn(
                "eval_mode",
                f"{name} has trainable parameters but is in eval mode, as from_pretrained leaves a model, so "
                f"{effect}. Call model.train() before the run.",
            )
            return


def _is_set_by_a_parent(name: str, modules: Mapping[str, nn.Module]) -> bool:
    """Whether a module around this one has a `train` method of its own, which decides the modes."""
    while name:
        name = name.rpartition(".")[0]
        train = type(modules.get(name, modules[""])).train
        if not getattr(train, "__module__", "").startswith(("torch.", "transformers.", "peft.")):
            return True
    return False


def _effect_of_eval_mode(part: nn.Module) -> str | None:
    inside = [module for module in part.modules() if not module.training]
    if any(_drops(module) for module in inside):
        return "its dropout is off"
    # Scripts freeze BatchNorm's statistics on purpose, so only a loaded model counts.
    if hasattr(part, "from_pretrained") and _tracks_statistics(inside):
        return "its BatchNorm statistics are frozen"
    return None


def _drops(module: nn.Module) -> bool:
    kind = type(module).__name__
    if "Drop" in kind or "StochasticDepth" in kind:
        rates = [getattr(module, name, 0) for name in ("p", "drop_prob")]
    elif isinstance(module, nn.RNNBase) and module.num_layers == 1:
        rates = []
    else:
        # Attention and recurrent layers keep a rate, and call a function.
        rates = [value for name, value in vars(module).items() if name.endswith(("dropout", "layerdrop"))]
    return any(isinstance(rate, float) and rate > 0 for rate in rates)


def _tracks_statistics(modules: Iterable[nn.Module]) -> bool:
    tracking = (module for module in modules if getattr(module, "track_running_stats", False))
    return any(parameter.requires_grad for module in tracking for parameter in module.parameters())
