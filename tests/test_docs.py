"""The manual is run: `console` blocks and Python programs on the local stack, and excerpts against their source."""

import os
import re
import shlex
import sys
from pathlib import Path

import pytest
import yaml

from changeover.cli import reference
from tests.harness import eventually, run
from tests.manual import code_blocks

pytestmark = pytest.mark.local_only

BIN = Path(sys.prefix) / "user" / "bin"
"""Only the product, on the latest Python. `make test` installs it."""
TUTORIAL = Path("docs/tutorial.md")
PAGES = sorted([*Path().glob("*.md"), *Path("docs").glob("*.md")])


def commands(page):
    for source, language, text in code_blocks(page):
        if language == "console":
            yield from (line[2:] for line in text.splitlines() if line.startswith("$ "))
        elif language == "python" and not source:
            yield shlex.join([str(BIN / "python"), "-c", text])


@pytest.mark.parametrize("page", [page for page in PAGES if any(commands(page)) and page != TUTORIAL], ids=str)
async def test_a_pages_commands_succeed_in_order(env, page):
    shown = list(commands(page))
    for kind in ("rayjob", "rayservice", "trainjob"):
        if any(kind in command.lower() for command in shown):
            await env.add_kind(kind)
    variables = env.variables | {"PATH": f"{BIN}:{env.variables['PATH']}", "CHANGEOVER_UI_URL": "http://127.0.0.1:8233"}
    for command in shown:
        here = command.replace("--task-queue changeover", f"--task-queue {env.ns}").replace('"default', f'"{env.ns}')
        if "changeover promote" in command:  # as a person would, it waits until there is something to promote
            await eventually(lambda: env.all("Lease", "changeover.io/turn=busy"))
        ran = await run("bash", "-c", here, env=variables)
        assert ran.status == 0, f"{command}\n{ran.out}{ran.err}"


def steady_lines(text):
    """Less what differs from run to run: generated names, times, dates and the job's step."""
    varying = r"-[0-9a-z]{5}\b|[\d.]+ m?s\b|[\d-]{10} [\d:]+|(?<=saved step )\d+"
    return [" ".join(re.sub(varying, "", line).split()) for line in text.splitlines()]


async def test_the_tutorial_prints_what_it_shows(tmp_path):
    blocks = [text for _, language, text in code_blocks(TUTORIAL) if language == "console"]
    shown = [line for line in "".join(blocks).splitlines() if not line.startswith("$ ") and line != "..."]
    variables = {"XDG_STATE_HOME": str(tmp_path), "PATH": f"{BIN}:{os.environ['PATH']}"}
    try:
        ran = await run("bash", "-ec", "\n".join(["exec 2>&1", *commands(TUTORIAL)]), env=variables)
    finally:
        await run("changeover", "local", "down", env=variables)

    assert ran.status == 0, ran.out
    printed = iter(steady_lines(ran.out))
    for line in steady_lines("\n".join(shown)):
        assert line in printed, f"{line!r} is missing, or out of order, in:\n{ran.out}"


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_a_pages_excerpts_yaml_and_links_are_true(page):
    for source, language, text in code_blocks(page):
        assert not source or text in Path(source).read_text()
        assert language != "yaml" or isinstance(yaml.safe_load(text), dict)
    for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / link if link else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_reference_is_current():
    assert Path("docs/reference.md").read_text() == reference.page(), "run `make reference`"
