"""Hosts from all over the list, for workers that get no reply and must learn whether the network or the hosts are down.

The list is read a second time, and only when a worker asks. The sample goes through the output folder, which workers on
every node can read.
"""

import json
import random
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import closing, suppress
from typing import TYPE_CHECKING

from img2shards.errors import Img2ShardsError
from img2shards.fetch import urls
from img2shards.folder.folder import Folder
from img2shards.folder.names import PRIVATE
from img2shards.records import URL

if TYPE_CHECKING:  # A worker reads no list.
    from img2shards.lists import UrlList

_HOSTS = 128
_CHUNK, _STRIDE = 10_000, 50


def read_sample(folder: Folder, name: str) -> tuple[list[str], bool]:
    """The URLs so far, and whether they are all."""
    with suppress(Img2ShardsError, OSError):
        if stored := folder.storage.read(name):
            sample = json.loads(stored)
            return sample["urls"], sample["complete"]
    return [], False


class HostSampler:
    def __init__(self, folder: Folder, open_list: Callable[[], "UrlList"]) -> None:
        self.name = f"{PRIVATE}/hosts-{uuid.uuid4().hex}.sample"
        self._folder, self._open_list = folder, open_list
        self._thread: threading.Thread | None = None
        self._list: UrlList | None = None
        self._closed = False
        self._origins: list[str] = []
        self._last: list[str] = []
        self._seen = 0

    def start(self) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, name="host sample", daemon=True)
            self._thread.start()

    def close(self) -> None:
        self._closed = True
        if self._list:
            self._list.close()
        if self._thread:
            self._thread.join()
            with suppress(Img2ShardsError, OSError):
                self._folder.storage.remove([self.name])

    def _run(self) -> None:
        # The run itself meets whatever is wrong with the list or the folder, and reports it.
        with suppress(Img2ShardsError, OSError), closing(self._open_list()) as self._list:
            published = time.monotonic()
            for index in range(len(self._list.files)):
                for chunk in self._list.chunks(index, _CHUNK):
                    if self._closed:
                        return
                    for row in (*range(0, chunk.num_rows, _STRIDE), chunk.num_rows - 1):
                        self._consider(chunk[URL][row].as_py())
                    if time.monotonic() - published > 1:
                        self._publish(complete=False)
                        published = time.monotonic()
        with suppress(Img2ShardsError, OSError):
            self._publish(complete=True)

    def _consider(self, url: str | None) -> None:
        target = urls.parse(url or "")
        # robots.txt is the one path that every site lets a robot ask for.
        if target and (origin := f"{target.site.origin}/robots.txt") not in (*self._last, *self._origins):
            self._last, self._seen = [origin], self._seen + 1
            if len(self._origins) < _HOSTS:
                self._origins.append(origin)
            elif (place := random.randrange(self._seen)) < _HOSTS:
                self._origins[place] = origin

    def _publish(self, *, complete: bool) -> None:
        sample = {"urls": list(dict.fromkeys([*self._last, *reversed(self._origins)])), "complete": complete}
        self._folder.write(self.name, json.dumps(sample).encode(), owner="sample")
