"""Follow a page of the manual as its reader would: run each command and program, and compare the output shown."""

import os
import re
import subprocess
import sys
from pathlib import Path

from tests.running import COMMAND, environment

ROOT = Path(__file__).parents[1]
_MEASURED = re.compile(r"[\d.,]+ ?(?=(s|ms|min|h|[kMG]?B|images/s)\b)|(?<=127\.0\.0\.1:)\d+")


def blocks(page):
    """Each fenced block's language and text."""
    return re.findall(r"(?ms)^```(\w*)\n(.*?)^```", (ROOT / page).read_text())


def steps(page):
    """Each step's language and script, and the lines that the page shows it to print."""
    for language, text in blocks(page):
        if language == "console":
            for command, shown in re.findall(r"(?m)^\$ ((?:.*\\\n)*.*\n)((?:(?!\$ ).*\n)*)", text):
                yield "sh", command, shown.splitlines()
        elif language in ("sh", "python"):
            yield language, text, []


def _comparable(line):
    """Times, sizes, ports and the widths of columns differ from run to run."""
    return " ".join(_MEASURED.sub("#", line).split())


def take(step, folder, env=None):
    language, script, shown = step
    if language == "python":
        (folder / "program.py").write_text(script)
    command = ["bash", "-ec", script] if language == "sh" else [sys.executable, "program.py"]
    variables = environment({"PATH": f"{Path(COMMAND).parent}:{os.environ['PATH']}"} | (env or {}))
    done = subprocess.run(
        command, cwd=folder, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False
    )
    assert done.returncode == 0, f"{script}\n{done.stdout}"
    printed = set(map(_comparable, done.stdout.splitlines()))
    for line in shown:
        assert line in ("...", "") or _comparable(line) in printed, f"{script} did not print {line!r}:\n{done.stdout}"
    return done.stdout


def follow(page, folder, env=None):
    """Take every step of a page, and give all that they printed."""
    return "".join(take(step, folder, env) for step in steps(page))
