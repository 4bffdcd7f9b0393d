"""A hook of MkDocs that adds the page of errors and warnings, from the messages in the source."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

PACKAGE = Path(__file__).parent.parent / "disttrain"
PAGE = "messages.md"
GAP = "\N{HORIZONTAL ELLIPSIS}"
_OPENING = f"""\
# Errors and warnings

Search this page for a few words of a message. {GAP} stands for a name, a number or another message of this page,
and some messages are put together from several entries. Each section is a part of the package.

| Class | Meaning |
| --- | --- |
| `ConfigurationError` | An argument, a config file or the data cannot be used as given. Also a `ValueError` |
| `RankMismatchError` | The ranks disagree about something that they must share |
| `CheckpointError` | A checkpoint or weights could not be written or read |
| `NonFiniteError` | A loss or gradient was NaN or infinite, and the run may not skip it |
| `DisttrainError` | The base of these four, and any other error |
| `DisttrainWarning` | Advice: the run goes on. One that names `skip_checks` comes from a [check](checks.md) |

Lines that begin with `disttrain:` go through Python's logger of that name, and
`logging.getLogger("disttrain").setLevel(logging.WARNING)` silences the mere notices among them.
"""
_RAISES_OR_WARNS = re.compile(r"(Error|\.warn|\.warning|\.error|\.add_note)$")
_NAMING_A_STEP = re.compile(r"progress\.|comm\.(?!warn|announce)")
# A regular expression, HTML or CSS.
_NOT_PROSE = re.compile(r"\w\|\w|\.\* |</\w+>|<\w+ [\w-]+=|\{ ?[\w-]+: ?[^}]*;")


def messages_in(source: str) -> Iterator[str]:
    """Yields what is raised or warned, and any other phrase, since many messages are built before they are raised."""
    tree = ast.parse(source)
    left_out: set[ast.AST] = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}

    def visit(node: ast.AST, is_raised: bool) -> Iterator[str]:
        if isinstance(node, ast.Call) and _RAISES_OR_WARNS.search(ast.unparse(node.func)):
            is_raised = True
        if isinstance(node, ast.Call) and _NAMING_A_STEP.match(ast.unparse(node.func)):
            left_out.update(name for name in node.args[:1] if not (_text_of(name) or "").endswith("."))
        if (text := _text_of(node)) is not None and node not in left_out and not _NOT_PROSE.search(text):
            words = len(re.findall(r"[A-Za-z]{2,}", text))
            if words >= (3 if is_raised else 4) and text.count(" ") >= 2:
                yield text
        elif text is None:
            for child in ast.iter_child_nodes(node):
                yield from visit(child, is_raised)

    return visit(tree, False)


def _text_of(node: ast.AST) -> str | None:
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        text = re.sub(r"\{\w+(:[^}]*)?\}|%[sdg]", GAP, node.value)
    elif isinstance(node, ast.JoinedStr):
        text = "".join(str(part.value) if isinstance(part, ast.Constant) else GAP for part in node.values)
    else:
        return None
    return re.sub(f"{GAP}( ?{GAP})+", GAP, " ".join(text.split()))


def page(package: Path = PACKAGE) -> str:
    """Returns the page, with a section for each folder of the package."""
    sections: dict[str, list[str]] = {}
    for file in sorted(package.rglob("*.py")):
        title = ".".join([package.name, *file.relative_to(package).parent.parts[:1]])
        sections.setdefault(title, []).extend(messages_in(file.read_text(encoding="utf-8")))
    text = _OPENING
    for title, messages in sorted(sections.items()):
        if messages:
            text += f"\n## `{title}`\n\n" + "".join(map(_entry, dict.fromkeys(messages)))
    return text


def _entry(message: str) -> str:
    """Returns the message as an item of a list, with Markdown's signs escaped outside its code spans."""
    parts = message.split("`")
    parts[::2] = (re.sub(r"(\\|\*|__|\](?=\())", r"\\\1", part).replace("<", "&lt;") for part in parts[::2])
    return f"- {'`'.join(parts)}\n"


def on_files(files: Files, config: MkDocsConfig) -> Files:
    files.append(File.generated(config, PAGE, content=page()))
    return files
