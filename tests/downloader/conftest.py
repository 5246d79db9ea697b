import threading
from dataclasses import dataclass
from pathlib import Path

import pytest

import img2shards
from tests.running import fingerprints, picture, write_list
from tests.servers.web import WebServer


@dataclass
class Site:
    """A list of pictures whose server can hold its replies, so that a test acts at a known point of a run."""

    server: WebServer
    root: Path
    rows: int = 120

    def __post_init__(self):
        self._limit, self._served = None, 0
        self._turn = threading.Condition()
        self.urls = [self.server.route(f"/{n}.jpg", self._handler(picture(n))) for n in range(self.rows)]
        self.list = write_list(self.root / "list.tsv", self.urls)
        self.out = self.root / "out"

    def _handler(self, body):
        def handle(request):
            with self._turn:
                while self._limit is not None and self._served >= self._limit and not request.stopped.is_set():
                    self._turn.wait(0.1)
                self._served += 1
                self._turn.notify_all()
            request.reply(body)

        return handle

    def hold_after(self, replies):
        """None lets every reply go."""
        with self._turn:
            self._limit, self._served = replies, 0
            self._turn.notify_all()

    def wait_until_held(self):
        with self._turn:
            assert self._turn.wait_for(lambda: self._served >= self._limit, 90)

    def flags(self, **changes):
        usual = {"url_list": self.list, "output_folder": self.out, "caption_col": "caption", "image_size": 48}
        return usual | {"number_sample_per_shard": 25, "processes_count": 2, "thread_count": 4} | changes

    def reference(self, **changes):
        """The tars of an unbroken run in one process."""
        self.hold_after(None)
        folder = self.root / "reference"
        img2shards.download(**self.flags(output_folder=folder, processes_count=1, log_format="none", **changes))
        return fingerprints(folder)


@pytest.fixture
def site(server, tmp_path):
    return Site(server, tmp_path)
