"""The manual's pages, and the blocks on them."""

import re
import shlex
from typing import NamedTuple

from tests.launching import ROOT

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]


class Block(NamedTuple):
    language: str
    # The file that the reader is to save it as.
    title: str
    text: str


def blocks_of(page, language=None):
    found = re.findall(r'^```(\w+)(?: title="(.*?)")?\n(.*?)^```$', page.read_text(encoding="utf-8"), re.M | re.S)
    return [block for block in map(Block._make, found) if language in (None, block.language)]


def commands_in(block):
    return [shlex.split(line, comments=True) for line in block.text.replace("\\\n", "").splitlines()]


def commands_of(page):
    return [command for block in blocks_of(page, "sh") for command in commands_in(block)]
