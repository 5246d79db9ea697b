"""Run the installed command as a user would, and look at what it left."""

import hashlib
import io
import json
import os
import random
import signal
import subprocess
import sys
import tarfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pyarrow.parquet as pq
from PIL import ExifTags, Image
from PIL.PngImagePlugin import PngInfo

COMMAND = str(Path(sys.executable).with_name("img2shards"))


def words(*args, **flags):
    """`words("verify", folder, quick=True)` gives `img2shards verify folder --quick True`."""
    return [COMMAND, *map(str, args), *(word for name, value in flags.items() for word in (f"--{name}", str(value)))]


def environment(extra=None):
    inherited = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy") and "IMG2SHARDS" not in k}
    return inherited | {name: str(value) for name, value in (extra or {}).items()}


def run(*args, expect=0, env=None, cwd=None, stdin=None, **flags):
    """Asserts the exit code. The result's `text` is both streams."""
    done = subprocess.run(
        words(*args, **flags),
        input=stdin or "",
        capture_output=True,
        text=True,
        env=environment(env),
        cwd=cwd,
        check=False,
    )
    done.text = done.stderr + done.stdout
    assert expect in (None, done.returncode), f"exit {done.returncode}\n{done.text}"
    assert "Traceback" not in done.text, done.text
    return done


@contextmanager
def started(*args, env=None, popen=None, **flags):
    """The command in a process group of its own, which is killed on leaving. Both streams come on `stdout`."""
    settings = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT} | (popen or {})
    with subprocess.Popen(
        words(*args, **flags), text=True, env=environment(env), start_new_session=True, **settings
    ) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def wait_until(condition, timeout=90):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "the awaited state never came"
        time.sleep(0.01)
    return result


def picture(seed, size=(96, 64), format="JPEG"):
    """A small smooth image that differs by seed."""
    pixels = Image.frombytes("RGB", (6, 4), random.Random(seed).randbytes(72)).resize(size, Image.Resampling.BICUBIC)
    buffer = io.BytesIO()
    pixels.save(buffer, format)
    return buffer.getvalue()


def stamped(seed, stamp, format="JPEG"):
    """`picture`, with a text in the metadata that its format has."""
    exif, text, buffer = Image.Exif(), PngInfo(), io.BytesIO()
    exif[ExifTags.Base.DateTime] = stamp
    text.add_text("date:create", stamp)
    Image.open(io.BytesIO(picture(seed))).save(buffer, format, exif=exif, pnginfo=text, comment=stamp)
    return buffer.getvalue()


def write_list(path, urls):
    """A TSV with a header, whose captions count the rows."""
    path.write_text("url\tcaption\n" + "".join(f"{url}\tcaption {number}\n" for number, url in enumerate(urls)))
    return path


def serve_pictures(server, count, delay=0):
    return [server.add(f"/{number}.jpg", picture(number), delay=delay) for number in range(count)]


def fingerprints(folder, pattern="*.tar"):
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in sorted(Path(folder).glob(pattern))}


def snapshot(folder):
    """Bytes and time of every visible file, to show that none was touched."""
    ours = {"_img2shards", "_img2shards.state"}
    paths = [path for path in Path(folder).rglob("*") if path.is_file() and ours.isdisjoint(path.parts)]
    return {str(path.relative_to(folder)): (path.read_bytes(), path.stat().st_mtime_ns) for path in paths}


def members(tar_path):
    with tarfile.open(tar_path) as archive:
        return {member.name: archive.extractfile(member).read() for member in archive}


def metadata(folder):
    """Every row of every shard's parquet file."""
    return [row for path in sorted(Path(folder).glob("[0-9]*.parquet")) for row in pq.read_table(path).to_pylist()]


def markers(folder):
    return [json.loads(path.read_text()) for path in sorted(Path(folder).glob("*_stats.json"))]


def assert_whole(folder):
    """Every visible file reads to its end, and every marker's counts match its files."""
    for path in Path(folder).glob("*.tar"):
        assert path.read_bytes().endswith(bytes(1024)), path
        assert len(members(path)) % 3 == 0, path
    tables = {path.stem: pq.read_table(path) for path in Path(folder).glob("[0-9]*.parquet")}
    for path in Path(folder).glob("*_stats.json"):
        stem, marker = path.name.partition("_")[0], json.loads(path.read_text())
        assert tables[stem].num_rows == marker["count"]
        assert tables[stem]["status"].to_pylist().count("success") == marker["successes"]
        assert len(members(path.with_name(f"{stem}.tar"))) == 3 * marker["successes"]
