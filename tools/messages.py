"""Writes docs/messages.md from the messages in the source: python -m tools.messages"""

import ast
import re
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs" / "messages.md"
GAP = "\N{HORIZONTAL ELLIPSIS}"
_OPENING = f"""\
# Errors and warnings

Search this page for a few words of a message. {GAP} stands for a name, a number or another message of this page,
and some messages are put together from several entries. Each section links to the page that explains its rules.

| Class | Meaning |
| --- | --- |
| `ConfigurationError` | An argument, a config file or the data cannot be used as given. Also a `ValueError` |
| `RankMismatchError` | The ranks disagree about something that they must share |
| `CheckpointError` | A checkpoint or weights could not be written or read |
| `NonFiniteError` | A loss or gradient was NaN or infinite, and the run may not skip it |
| `DisttrainError` | The base of these four, and any other error |
| `DisttrainWarning` | Advice: the run goes on. One that names `skip_checks` comes from a [check](checks.md) |

Lines that begin with `disttrain:` go through Python's logger of that name, and
`logging.getLogger("disttrain").setLevel(logging.WARNING)` silences the mere notices among them. The findings of
[`report`](report.md#findings) and the causes of [`verify`](verify.md#likely-causes) are listed on their own pages.

<!-- Written by `python -m tools.messages`. Change a message in the source. -->
"""
# A module belongs to the first section that has the beginning of its path.
_SECTIONS = {
    "[Speed and memory](how-to/go-faster.md)": "data/balancing supervised/widths supervised/memory runtime/out_of",
    "[Data and batches](promise.md#data)": "data supervised/recipe engine/reading",
    "[Losses](losses.md)": "losses supervised/caching supervised/own supervised/assumptions supervised/passes",
    "[Optimizers and schedules](optimizers.md)": "optim range_test backends/needs backends/opt backends/plan",
    "[Loading, teachers and predictions](large-models.md)": "loading supervised/predicting backends/frozen",
    "[Launching](launching.md)": "backends/startup backends/zero/config runtime/roll_call runtime/network",
    "[FSDP](fsdp.md)": "backends/fsdp",
    "[Models on each backend](models.md)": "backends models shards",
    "[Stalls and rollbacks](long-runs.md)": "runtime/stalls runtime/watchdog handlers/roll_back",
    "[Skipped updates](guards.md)": "supervised/guard supervised/incidents handlers/spike",
    "[Object stores](stores.md)": "stores checkpoint/claim checkpoint/outages",
    "[Checkpoints and stopping](checkpoints.md)": "checkpoint paths handlers/checkpoint handlers/keeper handlers/e",
    "[Logging](logging.md)": "logs handlers/pro",
    "[Metrics](api.md#metrics)": "metrics",
    "[`report`](report.md)": "report cli/report",
    "[`verify`](verify.md)": "verify cli/verify",
    "[`init` and `doctor`](doctor.md)": "doctor cli",
    "[Engines, events and arguments](api.md)": "",
}
# These print results, so only what they raise counts.
_PRINTING = ("report/", "verify/", "cli/", "range_test/curve")
_TELLING = re.compile(r"(Error|Damaged|Displaced|\.warn|\.warning|\.error|\.add_note)$")
_NAMING_A_STEP = re.compile(r"progress\.|comm\.(?!warn|announce)")
_PATTERN = re.compile(r"\w\|\w|\.\* ")


def messages_in(source: str, only_told: bool) -> Iterator[str]:
    """Whatever is raised or warned, and any other phrase, since many messages are built before they are told."""
    tree = ast.parse(source)
    left_out: set[ast.AST] = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}

    def visit(node: ast.AST, is_told: bool) -> Iterator[str]:
        if isinstance(node, ast.Call) and _TELLING.search(ast.unparse(node.func)):
            is_told = True
        if isinstance(node, ast.Call) and _NAMING_A_STEP.match(ast.unparse(node.func)):
            left_out.update(name for name in node.args[:1] if not (_text_of(name) or "").endswith("."))
        if (text := _text_of(node)) is not None and node not in left_out and not _PATTERN.search(text):
            words = len(re.findall(r"[A-Za-z]{2,}", text))
            if (is_told or not only_told) and words >= (3 if is_told else 4) and text.count(" ") >= 2:
                yield text
        elif text is None:
            for child in ast.iter_child_nodes(node):
                yield from visit(child, is_told)

    return visit(tree, False)


def _text_of(node: ast.AST) -> str | None:
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        text = re.sub(r"\{\w+(:[^}]*)?\}|%[sdg]", GAP, node.value)
    elif isinstance(node, ast.JoinedStr):
        text = "".join(str(part.value) if isinstance(part, ast.Constant) else GAP for part in node.values)
    else:
        return None
    return re.sub(f"{GAP}( ?{GAP})+", GAP, " ".join(text.split()))


def by_section() -> dict[str, list[str]]:
    found: dict[str, list[str]] = {title: [] for title in _SECTIONS}
    for file in sorted((ROOT / "disttrain").rglob("*.py")):
        path = file.relative_to(ROOT / "disttrain").as_posix()
        title = next(title for title, starts in _SECTIONS.items() if path.startswith(tuple(starts.split(" "))))
        found[title] += messages_in(file.read_text(encoding="utf-8"), path.startswith(_PRINTING))
    return {title: list(dict.fromkeys(messages)) for title, messages in found.items()}


def page() -> str:
    sections = (f"\n## {title}\n\n" + "".join(map(_entry, messages)) for title, messages in by_section().items())
    return _OPENING + "".join(sections)


def _entry(message: str) -> str:
    """Outside its code spans, no sign of a message may act as markup."""
    parts = message.split("`")
    parts[::2] = (re.sub(r"(\\|\*|__|\](?=\())", r"\\\1", part).replace("<", "&lt;") for part in parts[::2])
    return f"- {'`'.join(parts)}\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
