"""A new format is one file: in another package, with an entry point, or in formats/builtin/."""

import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import img2shards
from tests.running import environment, run, serve_pictures, write_list

HERE = Path(__file__).parent


def python(*words, env):
    command = [sys.executable, *map(str, words)]
    done = subprocess.run(command, env=environment(env), capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The variables under which pip has installed the zip format, and one that does not load."""
    root = tmp_path_factory.mktemp("plugin")
    wheel = root / "zip_format-1-py3-none-any.whl"
    details = {
        "METADATA": "Metadata-Version: 2.1\nName: zip-format\nVersion: 1\n",
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "entry_points.txt": "[img2shards.formats]\nzip = zip_format:FORMAT\nbroken = nowhere:FORMAT\n",
        "RECORD": "",
    }
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.write(HERE / "zip_format.py", "zip_format.py")
        for name, text in details.items():
            archive.writestr(f"zip_format-1.dist-info/{name}", text)
    python("-m", "pip", "--isolated", "install", "--no-index", "--target", root / "site", wheel, env={})
    return {"PYTHONPATH": root / "site"}


def test_an_installed_format_is_downloaded_verified_and_read(installed, server, tmp_path):
    url_list, out = write_list(tmp_path / "l.tsv", serve_pictures(server, 3)), tmp_path / "out"
    run(url_list, output_folder=out, output_format="zip", caption_col="caption", processes_count=1, env=installed)
    with zipfile.ZipFile(out / "00000.zip") as archive:
        assert archive.read("000000002.txt") == b"caption 2"
    assert "3 samples" in run("verify", out, env=installed).stdout
    script = "import img2shards, sys; print([sample['caption'] for sample in img2shards.open_dataset(sys.argv[1])])"
    assert python("-c", script, out, env=installed).strip() == str([f"caption {number}" for number in range(3)])
    assert 'the format "zip", unless another package provides that' in run("verify", out, expect=2).text


def test_an_installed_format_passes_the_conformance_suite(installed):
    arguments = (HERE / "test_conformance.py", "-q", "-k", "zip", "-p", "no:cacheprovider")
    assert "11 passed" in python("-m", "pytest", *arguments, env=installed)


@pytest.mark.parametrize(("name", "message"), [("broken", "from nowhere:FORMAT, does not load"), ("zpi", ", zip")])
def test_a_format_that_is_broken_or_unknown_is_refused(installed, tmp_path, name, message):
    url_list = write_list(tmp_path / "l.tsv", ["http://127.0.0.1:1/a.jpg"])
    assert message in run(url_list, output_folder=tmp_path / "out", output_format=name, env=installed, expect=2).text


def test_one_file_adds_a_built_in_format_and_help_loads_none(server, tmp_path):
    copy = shutil.copytree(Path(img2shards.__file__).parent, tmp_path / "site/img2shards")
    shutil.copy(HERE / "zip_format.py", copy / "formats/builtin/zip.py")
    variables = {"PYTHONPATH": copy.parent}
    url_list = write_list(tmp_path / "l.tsv", serve_pictures(server, 1))
    run(url_list, output_folder=tmp_path / "out", output_format="zip", processes_count=1, env=variables, cwd=tmp_path)
    assert zipfile.is_zipfile(tmp_path / "out/00000.zip")
    done = run("download", "--help", env=variables | {"PYTHONPROFILEIMPORTTIME": 1})
    assert re.search(r"webdataset\W+(or )?zip", done.stdout)
    assert "img2shards.options.format_names" in done.stderr
    assert not any(module in done.stderr for module in ("img2shards.formats", "importlib.metadata", "pyarrow"))
