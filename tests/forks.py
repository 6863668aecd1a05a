"""Workers and commands are forked from a process that has imported everything, which saves each a second or two of CPU.

The manual's tests run the installed command itself.
"""

import asyncio
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

from changeover import cli

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["tests.preloaded"])


def _main(words, environ, folder):
    os.environ.clear()
    os.environ.update(environ)
    for number, (stream, mode) in enumerate((("stdin", "r"), ("stdout", "w"), ("stderr", "w"))):
        with (folder / stream).open(mode) as file:
            os.dup2(file.fileno(), number)
        setattr(sys, stream, os.fdopen(number, mode, closefd=False))
    cli.main(words, prog_name="changeover")


async def run_cli(words, environ, stdin):
    """The exit status, and what it wrote to standard output and error."""
    with tempfile.TemporaryDirectory() as temporary:
        (folder := Path(temporary)).joinpath("stdin").write_bytes(stdin or b"")
        process = FORKS.Process(target=_main, args=([*map(str, words)], environ, folder), daemon=True)
        process.start()
        while process.is_alive():
            await asyncio.sleep(0.02)
        return process.exitcode, (folder / "stdout").read_bytes(), (folder / "stderr").read_text()
