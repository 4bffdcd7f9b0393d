"""Each command of the manual is understood by the program that it names. Other tests run such commands to their end."""

import argparse
import re
import runpy
import sys
from pathlib import Path

import pytest
from accelerate.commands.launch import launch_command_parser
from torch.distributed.run import get_args_parser

from disttrain.cli import main
from tests.docs.manual import PAGES, commands_of
from tests.launching import ROOT

COMMANDS = {" ".join(words): words for page in PAGES if page.name != "tutorial.md" for words in commands_of(page)}


class Parsed(BaseException):
    pass


def parsed_by(program, monkeypatch):
    """The arguments as `program` parses them. It gets no further."""
    parse = argparse.ArgumentParser.parse_args

    def stop(*arguments):
        raise Parsed(parse(*arguments))

    with monkeypatch.context() as patch, pytest.raises(Parsed) as stopped:
        patch.setattr(argparse.ArgumentParser, "parse_args", stop)
        program()
    return stopped.value.args[0]


def check_script(words, monkeypatch):
    if words[0] in ("train.py", "chat.py"):  # The reader's own.
        return
    if words[:2] == ["-m", "disttrain"]:
        return check(words[1:], monkeypatch)
    is_module = words[0] == "-m"
    monkeypatch.setattr(sys, "argv", words[is_module:])
    start = runpy.run_module if is_module else runpy.run_path
    parsed_by(lambda: start(sys.argv[0], run_name="__main__"), monkeypatch)


def check(words, monkeypatch):
    program, *arguments = words
    if re.match(r"[A-Z_]+=", program):
        assert program.partition("=")[0] in "".join(path.read_text() for path in (ROOT / "launch").iterdir())
        check(arguments, monkeypatch)
    elif program == "disttrain":
        parsed_by(lambda: main(arguments), monkeypatch)
        if examples := [n for n, word in enumerate(arguments) if word.startswith("examples/")]:
            check_script(arguments[examples[0] :], monkeypatch)
    elif program == "accelerate":
        found = launch_command_parser().parse_args(arguments[1:])
        check_script(
            [*(["-m"] if found.module else []), found.training_script, *found.training_script_args], monkeypatch
        )
    elif program == "torchrun":
        check_script([get_args_parser().parse_args(arguments).training_script], monkeypatch)
    elif program == "python":
        check_script(arguments, monkeypatch)
    elif program == "sbatch":
        check([word for word in arguments if not re.match(r"--[\w-]+=", word)], monkeypatch)
    elif program.startswith("launch/"):
        check_script(arguments[1:], monkeypatch)
    elif program == "make":
        assert re.search(f"^{arguments[0]}:", (ROOT / "Makefile").read_text(), re.M)
    elif program.endswith("pytest"):
        file, name = arguments[0].split("::")
        assert f"def {name}(" in Path(file).read_text()
    else:
        assert program == "head"


@pytest.mark.parametrize("line", COMMANDS)
def test_the_command_is_understood(line, monkeypatch):
    monkeypatch.chdir(ROOT)
    words = COMMANDS[line]
    assert [w for w in words if w.startswith(("configs/", "launch/", "examples/")) and not Path(w).is_file()] == []
    check(words[: words.index("|")] if "|" in words else words, monkeypatch)
