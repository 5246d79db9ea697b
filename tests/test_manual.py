"""Each flag, file name and link in the manual exists. tests/slow/test_guides.py runs its commands and programs."""

import re
from functools import cache

import pytest

from img2shards.cli.main import COMMANDS, load_command
from tests.manual import ROOT, blocks, steps, take

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md")), *sorted(ROOT.glob("dataset_examples/*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
OTHER_PROGRAMS_FLAGS = {"flag", "cpus", "env", "init", "user", "dataset_config", "train_data_dir"}
FILE_NAME = r"(?!/)[\w./<>…-]*\.(?:json|jsonl|txt|html|md|log|py|toml|sh|yaml|pq|idx|csv)"


@cache
def source():
    return "".join(path.read_text() for path in ROOT.glob("img2shards/**/*.py"))


def flags_of(*commands):
    return {flag.name for name in commands for flag in load_command(name).flags} | {"help", "help_all", "version"}


def unknown_flags(text):
    """Those of a command of ours must be that command's, and those that stand alone must be some command's."""
    benchmark_flags = re.findall(r'add_argument\("--(\w+)', (ROOT / "benchmarks/__main__.py").read_text())
    calls = re.findall(r"(?<![\w/-])(?<!--tag )img2shards ((?:\\\n|[^`\n|#])*)", text)
    uses = [
        (words, flags_of(first if (first := words.partition(" ")[0]) in COMMANDS else "download")) for words in calls
    ]
    anyones = flags_of(*COMMANDS) | OTHER_PROGRAMS_FLAGS | set(benchmark_flags)
    uses += [(span, anyones) for span in re.findall(r"`((?:\w+ )?--[^`]*)`", text) if not span.startswith("img2shards")]
    named = ((name, known) for words, known in uses for name in re.findall(r"(?<![\w-])--([a-z][\w-]*)", words))
    return {name for name, known in named if name.replace("-", "_") not in known}


def unknown_files(text):
    """A name must be a file of the project, one that the code reads or writes, or one of the page's own examples."""
    examples = "".join(re.findall(r"(?ms)^```.*?^```|^    [^\n]*", text))

    def is_known(name):
        fixed_part = re.sub(r"^.*[/>]|^\d+", "", name)
        return any(ROOT.glob(name)) or any(ROOT.glob(f"[a-z]*/**/{name}")) or fixed_part in source() + examples

    return {name for name in re.findall(rf"`({FILE_NAME})`", text) if not is_known(name)}


@every_page
def test_every_flag_exists(page):
    assert not unknown_flags(page.read_text())


@every_page
def test_every_file_name_exists(page):
    assert not unknown_files(page.read_text())


def test_a_wrong_flag_or_file_name_is_found():
    text = (
        "    img2shards status x --json --shuffle\n`--no_such` `--shuffle` `classes.json` `classes.txt` `tests/no.py`"
    )
    assert unknown_flags(text) == {"shuffle", "no_such"}
    assert unknown_files(text) == {"classes.json", "tests/no.py"}


@every_page
def test_every_link_leads_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else []
        assert not anchor or anchor in {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


def test_the_readme_leads_to_every_page():
    linked = set(re.findall(r"\]\((docs/[^)#]*)", (ROOT / "README.md").read_text()))
    assert linked == {str(page.relative_to(ROOT)) for page in ROOT.glob("docs/**/*.md")}


def test_the_run_that_the_readme_shows_is_real(tmp_path):
    """Of its other blocks, test_packaging.py runs `make demo`, CI `make test`, and curate/test_recipes.py the rest."""
    assert "make test\n" in blocks("README.md")[1][1]
    assert "\nmake test\n" in (ROOT / ".ci/run").read_text()
    take(next(steps("README.md")), tmp_path)
