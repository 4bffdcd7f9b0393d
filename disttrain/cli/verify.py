"""`disttrain verify`: exit 0 if a script's updates are right, 1 if not, 2 if it could not run, 3 without proof."""

import argparse
import json
import signal
import sys
import traceback
from pathlib import Path
from typing import Any

from disttrain.errors import ConfigurationError, DisttrainError, require_count, require_positive
from disttrain.paths import typed_path
from disttrain.verify.compare import compare
from disttrain.verify.launch import one_process_config, read_config, record_run
from disttrain.verify.record import Request, RunRecord
from disttrain.verify.verdict import Verdict, as_json, as_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--config_file", type=Path, required=True, metavar="FILE", help="the Accelerate config to check")
    add("--num_processes", type=int, metavar="N", help="instead of the config's number")
    add("--updates", type=int, default=5, metavar="K", help="how many updates to compare (default: 5)")
    add("--reference_config_file", type=Path, metavar="FILE", help="compare with this layout, not with one process")
    add("--reference_num_processes", type=int, metavar="N", help="instead of the reference config's number")
    add("--mixed_precision", choices=["no", "bf16", "fp16"], help="for both runs, instead of the config's")
    add("--no_plain_check", action="store_true", help="skip the check against one plain large batch")
    add("--timeout", type=float, default=1800, metavar="SECONDS", help="for each of the runs (default: 1800)")
    add("--json", action="store_true", help="print the result as JSON")
    add("script", help="the training script, unchanged")
    add("script_arguments", nargs=argparse.REMAINDER, metavar="...", help="passed to the script").required = False


def run(arguments: argparse.Namespace) -> int:
    # As an exception, a stop signal also ends the ranks.
    earlier = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        verdict = _verify(arguments)
    except Exception as error:  # Any failure must give the status 2.
        if arguments.json:
            print(json.dumps({"verdict": "error", "error": str(error)}, indent=2))
        if isinstance(error, (DisttrainError, OSError)):
            raise
        # Python's own status for a crash is 1, which here means that the runs differ.
        traceback.print_exc()
        return 2
    finally:
        signal.signal(signal.SIGTERM, earlier)
    print(as_json(verdict) if arguments.json else as_text(verdict))
    return {"agree": 0, "different": 1, "no proof": 3}[verdict.outcome]


def _verify(arguments: argparse.Namespace) -> Verdict:
    _check(arguments)
    config = read_config(arguments.config_file, arguments.num_processes, "--num_processes")
    other = None
    if arguments.reference_config_file:
        other = read_config(
            arguments.reference_config_file, arguments.reference_num_processes, "--reference_num_processes"
        )

    def record(title: str, settings: dict[str, Any], processes: int | None, request: Request, *flags: Any) -> RunRecord:
        flags += ("--num_processes", processes) if processes else ()
        precision = "no" if request.isolates else arguments.mixed_precision
        flags += ("--mixed_precision", precision) if precision else ()
        print(f"disttrain verify: starting the {title}", file=sys.stderr, flush=True)
        script = [arguments.script, *arguments.script_arguments]
        return record_run(title, settings, flags, script, request, arguments.timeout)

    request = Request(arguments.updates, add_windows=True)
    first = record(f"run under {arguments.config_file}", config, arguments.num_processes, request)
    request = first.request_for_reference(arguments.updates, plain_check=not arguments.no_plain_check)
    # With other threads, a sum in the data's preparation would round differently.
    threads = ("--num_cpu_threads_per_process", first.threads)
    other = other or one_process_config(first, config)
    second = record("reference run", other, arguments.reference_num_processes, request, *threads)
    verdict = compare(first, second)
    if verdict.needs_isolation:
        request = first.request_for_reference(arguments.updates, plain_check=True, isolates=True)
        try:
            third = record("run for the plain check", one_process_config(first, config), None, request, *threads)
        except DisttrainError as error:  # The script need not work in float32, or with its draws held.
            verdict.notes.append(f"{str(error).splitlines()[0]} {str(error).splitlines()[-1]}")
        else:
            verdict = compare(first, second, third)
    if (made := len(first.script_updates)) < arguments.updates:
        verdict.notes.append(f"The script's run ended after {made} of {arguments.updates} updates.")
    return verdict


def _check(arguments: argparse.Namespace) -> None:
    for name in ("config_file", "reference_config_file"):
        if getattr(arguments, name) is not None:
            setattr(arguments, name, typed_path(f"--{name}", getattr(arguments, name)))
    arguments.script = str(typed_path("The script", arguments.script))
    for name in ("updates", "num_processes", "reference_num_processes"):
        if getattr(arguments, name) is not None:
            require_count(f"--{name}", getattr(arguments, name))
    require_positive("--timeout", arguments.timeout)
    if arguments.reference_num_processes and not arguments.reference_config_file:
        raise ConfigurationError("--reference_num_processes needs --reference_config_file.")
    if not Path(arguments.script).is_file():
        raise ConfigurationError(f"The script {arguments.script} is no file. Put verify's own options before it.")
