"""Reads the manual's code blocks, so that tests can run what it shows."""

import re
from pathlib import Path
from typing import NamedTuple

_BLOCK = re.compile(r"^(?:<!-- from (\S+) -->\n)?```(\w+)\n(.*?)^```", re.DOTALL | re.MULTILINE)


class CodeBlock(NamedTuple):
    source: str
    """The file that it quotes, if any."""
    language: str
    text: str


def code_blocks(page):
    return [CodeBlock(*found) for found in _BLOCK.findall(Path(page).read_text())]
