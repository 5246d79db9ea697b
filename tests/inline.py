"""Downloads that run the real store and image code in the test's own process, on canned replies."""

from dataclasses import dataclass, field
from unittest.mock import patch

from img2shards.downloader.download import run_download
from img2shards.downloader.retry import run_repair, run_retry
from img2shards.downloader.worker.decoders import Processor
from img2shards.execution.engine import Engine
from img2shards.execution.messages import Done
from img2shards.folder.folder import Folder
from img2shards.folder.shard.open_shard import OpenShard
from img2shards.folder.shard.task import ShardResult
from img2shards.options.commands import VerifyOptions
from img2shards.options.job import StorageOptions
from img2shards.options.settings import Settings, pick
from img2shards.reasons import TRANSIENT
from img2shards.records import Failure


@dataclass
class Inline:
    replies: dict[str, bytes | Failure]
    asked: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    public_only: list[bool] = field(default_factory=list)
    """As the workers of each run were told."""

    def __call__(self, work, stream, report):
        self.public_only.append(work.fetch.public_only)
        folder, process = Folder(work.url, work.storage), Processor(work.images, work.hashes)
        for task in stream.tasks:
            shard = OpenShard(folder, work.job, task.payload)
            try:
                while not isinstance(step := shard.advance(), ShardResult):
                    for row in reversed(step):
                        self.asked.append(row.url)
                        reply = self.replies[row.url]
                        shard.record(row.index, reply if isinstance(reply, Failure) else process(row, reply))
            finally:
                shard.close()
            report(Done(task.number, step))

    def progress(self, progress):
        pass

    def notice(self, text):
        self.notices.append(text)

    def count(self, stage, done, total):
        pass

    def download(self, **options):
        with patch.object(Engine, "run", self):
            return run_download(Settings.of(options), self)

    def retry(self, folder, **values):
        with patch.object(Engine, "run", self):
            return run_retry(Folder(folder, pick(StorageOptions, values)), TRANSIENT, values, self)

    def repair(self, folder, **options):
        with patch.object(Engine, "run", self):
            return run_repair(Folder(folder), VerifyOptions(**options), {}, self)
