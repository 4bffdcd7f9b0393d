"""Follows docs/tutorial.md: saves its files, types its commands, and compares what they print."""

import re

import pytest

from tests.docs.manual import DOCS, blocks_of, commands_in
from tests.launching import environment, free_port, run

PAGE = DOCS / "tutorial.md"


def typed(command, folder, **options):
    if command[:2] == ["accelerate", "launch"]:
        command = [*command[:2], "--main_process_ip", "127.0.0.1", "--main_process_port", free_port(), *command[2:]]
    return run(command, environment(), folder, **options)


@pytest.fixture(scope="module")
def followed(tmp_path_factory):
    """The reader's folder, and each text that the page shows with what was printed just before it."""
    folder, output, shown = tmp_path_factory.mktemp("tutorial"), "", []
    for block in blocks_of(PAGE):
        if block.language == "python":
            (folder / block.title).write_text(block.text)
        elif block.language == "text":
            shown.append((block.text, output))
        else:
            output = ""
            for command in commands_in(block):
                if command[0] == "cd":
                    folder /= command[1]
                else:
                    output += typed(command, folder).output
            assert "Warning" not in output, output
    return folder, shown


@pytest.mark.xdist_group("tutorial")
def test_the_commands_print_what_the_page_shows(followed):
    folder, shown = followed
    assert len(shown) == 5 and (folder / "runs" / "spirals" / "report.html").is_file()
    for text, output in shown:
        assert [part for part in re.split(r"\n|\.\.\.", text) if part not in output] == [], output


@pytest.mark.slow
@pytest.mark.xdist_group("tutorial")
def test_verify_objects_to_a_batch_norm(followed):
    folder, _ = followed
    task = (folder / "task.py").read_text()
    (folder / "task.py").write_text(task.replace("nn.Linear(2, 64), ", "nn.Linear(2, 64), nn.BatchNorm1d(64), "))
    finished = typed(commands_in(blocks_of(PAGE, "sh")[-1])[0], folder, check=False)
    assert finished.returncode == 1 and "BatchNorm" in finished.output.partition("DIFFER")[2], finished.output
