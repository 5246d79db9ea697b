"""img2shards demo"""

import os
import signal
import tempfile
import threading
from pathlib import Path
from typing import Any

from img2shards import api
from img2shards.cli.flags import command
from img2shards.display.terminal import err
from img2shards.errors import UsageError
from img2shards.options.commands import DemoOptions

_LIST_NAME = "img2shards-demo.tsv"


def _refuse_real_data(location: str) -> None:
    from img2shards.folder.detect import detect_layout
    from img2shards.folder.folder import Folder
    from img2shards.folder.job.record import read_job

    folder = Folder(location)
    job = read_job(folder)
    if detect_layout(folder, folder.storage.list()) and not (job and str(job.segments[0].source).endswith(_LIST_NAME)):
        raise UsageError(f"{folder.name} holds shards that are not the demo's. Choose another --output_folder.")


def _serve(url_list: Path, rows: str) -> int:
    stopped = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stopped.set())
    try:
        with url_list.open("x") as file:
            file.write(rows)
    except OSError as error:
        raise UsageError(f"Cannot create {url_list}: {error.strerror}. Give --serve a new file's name.") from None
    try:
        err.line(f"Serving the URLs of {url_list} on 127.0.0.1. Go on in another terminal, and stop this with Ctrl-C.")
        stopped.wait()
    finally:
        url_list.unlink(missing_ok=True)  # Its URLs die with the server.
    return 0


@command("demo", examples=["img2shards demo", "img2shards demo --serve demo.tsv"])
def demo(**options: Any) -> int:
    """Run a real download with no internet, and leave the shards to look at.

    It serves generated images and a few bad links on loopback.
    """
    chosen = DemoOptions(**options)
    from img2shards.demo import demo_site

    if chosen.serve:
        with demo_site(chosen.images) as rows:
            return _serve(Path(chosen.serve), rows)
    _refuse_real_data(chosen.output_folder)
    os.environ["no_proxy"] = os.environ["NO_PROXY"] = "127.0.0.1"
    err.line(f"Serving {chosen.images:,} generated images and a few bad links on 127.0.0.1, for this run only.")
    with demo_site(chosen.images) as rows, tempfile.TemporaryDirectory() as scratch:
        url_list = Path(scratch, _LIST_NAME)
        url_list.write_text(rows)
        values = {"url_list": url_list, "caption_col": "caption", "output_folder": chosen.output_folder}
        values |= {"number_sample_per_shard": 100, "incremental_mode": "overwrite", "retries": 0}
        return api.download(**values).exit_code
