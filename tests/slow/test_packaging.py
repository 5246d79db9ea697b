"""Installed outside the checkout, with no extra, it works."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.running import environment

ROOT = Path(__file__).parents[2]


def call(*command, cwd, expect=0, env=None):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True, env=env, check=False)
    assert done.returncode == expect, done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize("source", ["wheel", "clone"])
def test_the_demo_runs_from_an_installed_copy(tmp_path, source):
    pip, command = tmp_path / ".venv-demo/bin/pip", tmp_path / ".venv-demo/bin/img2shards"
    if source == "wheel":
        call(sys.executable, "-m", "venv", ".venv-demo", cwd=tmp_path)
        call(pip, "wheel", "--no-deps", ROOT, cwd=tmp_path)
        call(pip, "install", *tmp_path.glob("img2shards-*.whl"), cwd=tmp_path)
        assert list(tmp_path.glob(".venv-demo/lib/*/site-packages/img2shards/py.typed"))
    else:
        call("git", "clone", ROOT, ".", cwd=tmp_path)
        assert "Saved 303 of 309 rows" in call("make", "demo", f"PYTHON={sys.executable}", cwd=tmp_path)
        # As on a platform for which they have no wheels.
        call(pip, "uninstall", "-y", "uvloop", "cykooz-resizer", cwd=tmp_path)

    def img2shards(*words, expect=0):
        return call(command, *words, cwd=tmp_path, expect=expect, env=environment())

    assert "Saved 303 of 309 rows" in img2shards("demo")
    assert "303 samples" in img2shards("verify", "demo-shards")
    resizer = "cykooz" if source == "wheel" else "pillow"
    assert f'"resizer": "{resizer}"' in (tmp_path / "demo-shards/_img2shards/job.json").read_text()

    (tmp_path / "l.txt").write_text("http://127.0.0.1:1/a.jpg\n")
    for extra, words in {
        "tfrecord": ("--output_format", "tfrecord"),
        "wandb": ("--enable_wandb",),
        "ray": ("--distributor", "ray"),
        "spark": ("--distributor", "pyspark"),
        "s3": ("--output_folder", "s3://bucket/images"),
    }.items():
        assert f'pip install ".[{extra}]"' in img2shards("l.txt", *words, expect=2)
    assert not (tmp_path / "images").exists()
