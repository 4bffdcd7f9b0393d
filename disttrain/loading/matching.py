"""Which of a file's tensors goes where in a model, and whether the rest is a head or a fault."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from disttrain.backends.model_info import ModelInfo
from disttrain.checkpoint.source import TensorSource
from disttrain.errors import CheckpointError
from disttrain.loading import empty, pretrained
from disttrain.loading.history import View, before_resizing
from disttrain.loading.pretrained import Conversion
from disttrain.models.pretrained import is_pretrained
from disttrain.wording import some


@dataclass
class Match:
    """What is loaded from where. Names are those of the model's tensors. A tied weight goes by its first."""

    # The key that each is read from.
    keys: dict[str, str] = field(default_factory=dict)
    # Each conversion, with the name of its result that each is taken from.
    conversions: list[tuple[Conversion, dict[str, str]]] = field(default_factory=list)
    # The parameters that the file does not have, and its keys that the model does not have.
    new: list[str] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)
    # For a parameter that was resized as the model was built: its key, and the tensor that it was before.
    resized: dict[str, tuple[str, View]] = field(default_factory=dict)
    # Two names of one parameter, and the key of each.
    ties: list[tuple[str, str, str, str]] = field(default_factory=list)

    @property
    def loaded(self) -> set[str]:
        return {*self.keys, *(name for _, results in self.conversions for name in results)}

    def read(self, source: TensorSource, name: str) -> Tensor:
        if name in self.keys:
            return source.read(self.keys[name])
        (conversion, results), *_ = (entry for entry in self.conversions if name in entry[1])
        return conversion.run(source.read)[results[name]]


class _Backbone:
    """The part of a model that a file may have been saved from. Its tensors have `local` names within it."""

    def __init__(self, info: ModelInfo, path: str, source: TensorSource) -> None:
        self.path, self.module = path, info.modules[path]
        prefix = f"{path}.".lstrip(".")
        self.local = {n: n.removeprefix(prefix) for n in _all_names(info) if n.startswith(prefix)}
        self.renamed = {key: key for key in source.meta}
        self.conversions: list[Conversion] = []
        # A file that was saved with the adapters has peft's names itself.
        if all(pretrained.without_peft(key) == key for key in source.meta):
            self.local = {name: pretrained.without_peft(local) for name, local in self.local.items()}
        if is_pretrained(self.module):
            known = dict.fromkeys(self.local.values(), True)
            self.renamed, self.conversions = pretrained.translate(self.module, source.meta, known)

    def count_matches(self) -> int:
        converted = sum(len(conversion.keys) for conversion in self.conversions)
        return len(set(self.renamed.values()) & set(self.local.values())) + converted

    def part_of(self, local: str) -> str:
        """The child of the backbone that a tensor lies in, or its head if that lies deeper."""
        base = f"{getattr(self.module, 'base_model_prefix', '')}." if is_pretrained(self.module) else "."
        # Transformers keeps the pooler in its base model, and BERT's two pretraining heads in one child.
        if is_pretrained(self.module) and local.startswith("cls."):
            return ".".join(local.split(".")[:2])
        return "pooler" if local.removeprefix(base).startswith("pooler.") else local.partition(".")[0]


def _all_names(info: ModelInfo) -> list[str]:
    return [*info.shapes, *info.aliases, *info.buffers()]


def _find_backbone(info: ModelInfo, source: TensorSource) -> _Backbone:
    """The module whose names fit the file best: the model itself, or one that it wraps."""
    endings = Counter(
        ".".join(parts[:split])
        for parts in (name.split(".") for name in _all_names(info))
        for split in range(len(parts))
        if ".".join(parts[split:]) in source.meta
    )
    most = max(endings.values(), default=0)
    paths = [path for path, count in endings.items() if count == most and path in info.modules]
    outermost: list[str] = []
    for path, module in info.modules.items():
        if is_pretrained(module) and not _is_within(path, outermost):
            outermost.append(path)
    paths = [path for path in paths if not _is_within(path, outermost)] + outermost
    candidates = [_Backbone(info, path, source) for path in dict.fromkeys(["", *paths])]
    best = max(candidates, key=_Backbone.count_matches)
    if not best.count_matches():
        raise CheckpointError(
            f"No tensor of {source.name} fits this {type(info.model).__name__}. It holds {some(source.meta)}, "
            f"and the model has {some(info.shapes)}. Build the model that was saved."
        )
    rivals = [backbone.path for backbone in candidates if backbone.count_matches() == best.count_matches()]
    if best.path and len(rivals) > 1:
        raise CheckpointError(f"{source.name} fits {some(rivals)} alike. Save one file with the whole model's names.")
    return best


def _is_within(name: str, prefixes: Iterable[str]) -> bool:
    return any(not prefix or f"{name}.".startswith(f"{prefix}.") for prefix in prefixes)


def match(info: ModelInfo, source: TensorSource, skipped: Collection[str], may_have_new_head: bool) -> Match:
    """`skipped` names modules or tensors, of the model or of the file, that are not to be loaded."""
    backbone = _find_backbone(info, source)
    everything = [*_all_names(info), *backbone.local.values(), *source.meta]
    for name in skipped:
        if not name or not any(_is_within(other, [name]) for other in everything):
            raise CheckpointError(f"skip_weights names {name!r}, which neither the model nor {source.name} has.")
    not_loaded = {
        info.aliases.get(name, name)
        for name in _all_names(info)
        if _is_within(name, skipped) or _is_within(backbone.local.get(name, name), skipped)
    }
    in_file: dict[str, tuple[Any, Tensor]] = {
        local: (key, source.meta[key]) for key, local in backbone.renamed.items() if not _is_within(key, skipped)
    }
    for conversion in backbone.conversions:
        in_file |= {local: (conversion, found) for local, found in conversion.run(source.meta.__getitem__).items()}

    found, faults = Match(), []
    tensors: dict[str, Tensor] = {**info.parameters(), **info.buffers()}
    results: dict[int, dict[str, str]] = {id(conversion): {} for conversion in backbone.conversions}
    taken = set(not_loaded)
    for alias, local in backbone.local.items():
        name = info.aliases.get(alias, alias)
        if local not in in_file:
            continue
        origin, saved = in_file[local]
        if name in taken:
            key = found.resized[name][0] if name in found.resized else found.keys.get(name)
            if key is not None and isinstance(origin, str) and origin != key:
                found.ties.append((name, alias, key, origin))
            continue
        taken.add(name)
        shape = info.shapes.get(name, tuple(tensors[name].shape))
        old = _old_form(tensors[name], saved) if isinstance(origin, str) and shape != saved.shape else None
        faults += _misfits(name, shape if old is None else old.shape, tensors[name], saved)
        if old is not None:
            found.resized[name] = origin, old
        elif isinstance(origin, str):
            found.keys[name] = origin
        else:
            results[id(origin)][name] = local
    found.conversions = [(conversion, results[id(conversion)]) for conversion in backbone.conversions]
    loaded = found.loaded
    found.new = [name for name in info.shapes if name not in loaded and name not in found.resized]
    missing = [name for name in tensors if name in backbone.local and name not in taken]
    heads = _new_heads(info, backbone, in_file) if may_have_new_head else set()
    faults += [f"it lacks {name}" for name in _missing_in_the_backbone(info, backbone, missing, heads)]
    known = {*backbone.local.values(), *(name for name, _ in backbone.module.named_buffers())}
    extra = [local for local in in_file if local not in known and not pretrained.may_be_extra(backbone.module, local)]
    extra = [local for local in extra if not _is_within(local, skipped)]
    found.dropped = _dropped_heads(backbone, extra, in_file)
    faults += [f"the model lacks {local}" for local in extra if local not in found.dropped]
    if faults:
        raise CheckpointError(
            f"{source.name} does not fit this {type(info.model).__name__}: {some(faults, '; ')}. Build the model "
            "that was saved, or name in skip_weights= what is not to be loaded."
        )
    return found


def _old_form(tensor: Tensor, saved: Tensor) -> View | None:
    view = empty.origin_of(tensor)
    old = None if view is None else before_resizing(view, tuple(saved.shape))
    return old if old is not None and old.memory.last is not None else None


def _misfits(name: str, shape: tuple[int, ...], tensor: Tensor, saved: Tensor) -> list[str]:
    if tuple(saved.shape) != shape:
        return [f"{name} is {list(saved.shape)} there but {list(shape)} here"]
    # Whole numbers or single bytes in place of a weight are quantised, and mean nothing without their scales.
    is_quantised = not saved.is_floating_point() or saved.element_size() == 1
    if isinstance(tensor, nn.Parameter) and tensor.is_floating_point() and is_quantised:
        return [] if saved.dtype == tensor.dtype else [f"{name} is {saved.dtype} there but {tensor.dtype} here"]
    return []


def _new_heads(info: ModelInfo, backbone: _Backbone, in_file: Collection[str]) -> set[str]:
    """A head is a child of which the file has nothing. Without a named base model, it must come after all others."""
    # A head may have a weight that is tied to the backbone's.
    untied = [local for name, local in backbone.local.items() if name not in info.aliases]
    local_names = [backbone.local[name] for name in info.shapes if name in backbone.local]
    parts = list(dict.fromkeys(map(backbone.part_of, local_names)))
    present = {backbone.part_of(local) for local in untied if local in in_file}
    if not is_pretrained(backbone.module):
        last = max((index for index, part in enumerate(parts) if part in present), default=-1)
        return set(parts[last + 1 :])
    base = backbone.module.base_model_prefix
    # T5 and the base models themselves have their layers as children.
    candidates = set(parts) - {base} if base in parts else {"pooler"}
    return candidates - present


def _missing_in_the_backbone(info: ModelInfo, backbone: _Backbone, missing: list[str], heads: set[str]) -> list[str]:
    adapters = pretrained.adapter_prefixes(info.model)
    return [
        name
        for name in missing
        if backbone.part_of(backbone.local[name]) not in heads
        and not name.startswith(adapters)
        and not name.endswith("num_batches_tracked")
        and not pretrained.may_be_missing(backbone.module, backbone.local[name])
    ]


def _dropped_heads(backbone: _Backbone, extra: list[str], in_file: Collection[str]) -> list[str]:
    """Those in a child of which the model takes nothing. A numbered one is a further layer, not a head."""
    own = set(backbone.local.values())
    used = {backbone.part_of(local) for local in in_file if local in own}
    if is_pretrained(backbone.module):
        base = f"{backbone.module.base_model_prefix}."
        # A key that fits nothing is not renamed, so it may have or lack the base model's prefix.
        used |= {local.removeprefix(base).partition(".")[0] for local in in_file if local in own} | {base[:-1]}
    return [local for local in extra if backbone.part_of(local) not in used and not backbone.part_of(local).isdigit()]
