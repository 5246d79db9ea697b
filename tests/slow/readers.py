"""Run a snippet of docs/training.md, or any script, in a process of its own with the real libraries, offline."""

import importlib.util
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.running import environment

ROOT = Path(__file__).resolve().parents[2]
OFFLINE = {"HF_HUB_OFFLINE": 1, "HF_DATASETS_OFFLINE": 1, "HF_HUB_DISABLE_TELEMETRY": 1, "DO_NOT_TRACK": 1}
OFFLINE |= {"WANDB_MODE": "disabled"}


def unavailable(what):
    message = f"{what} is missing. Run: make test-slow"
    if os.environ.get("CI") == "true":
        pytest.fail(message, pytrace=False)
    pytest.skip(message, allow_module_level=True)


def require(*modules):
    for module in modules:
        if importlib.util.find_spec(module) is None:
            unavailable(module)


def snippet(heading):
    """The first Python block under a heading."""
    text = (ROOT / "docs/training.md").read_text(encoding="utf-8")
    return re.search(rf"^#+ {heading}\n.*?^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)[1]


def evaluate(script, expression, folder, python=sys.executable, *, finalize=True):
    """Run a script beside a folder named `shards`, and give the value that an expression has at its end.

    `finalize=False` is for readers that leave pyarrow's threads running. Those now and then abort the interpreter's
    shutdown, after every row has been read.
    """
    cwd = folder.parent
    ending = f"\nif __name__ == '__main__':\n    import json\n    print(json.dumps({expression}))\n"
    if not finalize:
        ending += "    import os, sys\n    sys.stdout.flush()\n    os._exit(0)\n"
    (cwd / "script.py").write_text(script + ending, encoding="utf-8")
    caches = {"HF_HOME": cwd / "cache/hf", "WIDS_CACHE": cwd / "cache/wids"}
    done = subprocess.run(
        [python, "script.py"], cwd=cwd, env=environment(OFFLINE | caches), capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr[-6000:]
    return json.loads(done.stdout.splitlines()[-1])
