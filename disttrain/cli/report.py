"""`disttrain report RUN_DIR [OTHER_RUN_DIR]`."""

import argparse
import sys

from disttrain.errors import ConfigurationError, require_positive
from disttrain.paths import require_replaceable, typed_location
from disttrain.report.comparison import LOW_PRECISION_TOLERANCE, TOLERANCE, Comparison
from disttrain.report.render import MARK
from disttrain.report.run import read_run
from disttrain.report.summary import Summary

_IN_RUN_DIR = object()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", metavar="RUN_DIR", help="the folder or URL that TensorboardLogger wrote to")
    parser.add_argument("other", nargs="?", metavar="OTHER_RUN_DIR", help="a second run, to compare with the first")
    parser.add_argument(
        "--html",
        nargs="?",
        const=_IN_RUN_DIR,
        metavar="FILE",
        help="also write one self-contained page (default: RUN_DIR/report.html, or comparison.html for two runs)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")
    parser.add_argument("--tag", help="the tag= prefix to report on, if gradients were logged under several")
    parser.add_argument(
        "--tolerance",
        type=float,
        help=f"the relative gap at which runs part (default: {TOLERANCE:g}; {LOW_PRECISION_TOLERANCE:g} in 16 bits)",
    )


def run(arguments: argparse.Namespace) -> int:
    folder, path = typed_location("RUN_DIR", arguments.run_dir), None
    if arguments.html is _IN_RUN_DIR:
        path = folder / ("report.html" if arguments.other is None else "comparison.html")
    elif arguments.html is not None:
        path = typed_location("--html", arguments.html)
    if path is not None:
        require_replaceable(path, MARK)
    report: Summary | Comparison
    if arguments.other is not None:
        tolerance = None if arguments.tolerance is None else require_positive("--tolerance", arguments.tolerance)
        other = typed_location("OTHER_RUN_DIR", arguments.other)
        report = Comparison(read_run(folder, arguments.tag), read_run(other, arguments.tag), tolerance)
    elif arguments.tolerance is not None:
        raise ConfigurationError("--tolerance is for comparing two runs. Name a second one.")
    else:
        report = Summary(read_run(folder, arguments.tag))
    text = report.as_json() if arguments.json else report.as_text()
    # A terminal may lack the letters of a layer's name.
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))
    if path is not None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(report.as_html(), encoding="utf-8")
        print(f"Wrote {path}", file=sys.stderr)
    return 0
