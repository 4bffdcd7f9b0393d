"""`disttrain report RUN_DIR`."""

import argparse
import sys

from disttrain.paths import typed_path
from disttrain.report.page import as_html
from disttrain.report.run import read_run
from disttrain.report.summary import as_json, as_text, summarize

_IN_RUN_DIR = object()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", metavar="RUN_DIR", help="the folder that TensorboardLogger wrote to")
    parser.add_argument(
        "--html",
        nargs="?",
        const=_IN_RUN_DIR,
        metavar="FILE",
        help="also write one self-contained page (default: RUN_DIR/report.html)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")
    parser.add_argument("--tag", help="the tag= prefix to report on, if gradients were logged under several")


def run(arguments: argparse.Namespace) -> int:
    folder, path = typed_path("RUN_DIR", arguments.run_dir), None
    if arguments.html is not None:
        path = folder / "report.html" if arguments.html is _IN_RUN_DIR else typed_path("--html", arguments.html)
    summary = summarize(read_run(folder, arguments.tag))
    text = as_json(summary) if arguments.json else as_text(summary)
    # A terminal may lack the letters of a layer's name.
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))
    if path is not None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(as_html(summary), encoding="utf-8")
        print(f"Wrote {path}", file=sys.stderr)
    return 0
