"""img2shards demo"""

import os
import tempfile
from pathlib import Path
from typing import Any

from img2shards import api
from img2shards.cli.flags import command
from img2shards.display.terminal import err
from img2shards.errors import UsageError
from img2shards.options.commands import DemoOptions

_LIST_NAME = "img2shards-demo.tsv"


def _refuse_real_data(location: str) -> None:
    from img2shards.folder.folder import Folder
    from img2shards.folder.img2dataset.detect import detect_layout
    from img2shards.folder.job.record import read_job

    folder = Folder(location)
    job = read_job(folder)
    if detect_layout(folder, folder.storage.list()) and not (job and str(job.segments[0].source).endswith(_LIST_NAME)):
        raise UsageError(f"{folder.name} holds shards that are not the demo's. Choose another --output_folder.")


@command("demo", examples=["img2shards demo"])
def demo(**options: Any) -> int:
    """Run a real download with no internet, and leave the shards to look at.

    It serves generated images and a few bad links on loopback.
    """
    chosen = DemoOptions(**options)
    from img2shards.demo.site import demo_site

    _refuse_real_data(chosen.output_folder)
    os.environ["no_proxy"] = os.environ["NO_PROXY"] = "127.0.0.1"
    err.line(f"Serving {chosen.images:,} generated images and a few bad links on 127.0.0.1, for this run only.")
    with demo_site(chosen.images) as rows, tempfile.TemporaryDirectory() as scratch:
        url_list = Path(scratch, _LIST_NAME)
        url_list.write_text("".join(f"{url}\t{caption}\n" for url, caption in [("url", "caption"), *rows]))
        values = {"url_list": url_list, "caption_col": "caption", "output_folder": chosen.output_folder}
        values |= {"number_sample_per_shard": 100, "incremental_mode": "overwrite", "retries": 0}
        return api.download(**values).exit_code
