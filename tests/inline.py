"""An engine that runs the real store and image code in the test's own process, on canned replies."""

from dataclasses import dataclass, field

from img2shards.options.settings import Settings
from img2shards.reasons import TRANSIENT
from img2shards.records import Failure
from img2shards.run.decoders import Processor
from img2shards.run.download import run_download
from img2shards.run.mend import run_repair, run_retry
from img2shards.store.folder import Folder
from img2shards.store.shard.open_shard import OpenShard, ShardResult


@dataclass
class Inline:
    replies: dict[str, bytes | Failure]
    asked: list[str] = field(default_factory=list)

    def __call__(self, brief, tasks, report):
        folder, process = Folder(brief.url, brief.storage), Processor(brief.images, brief.hashes)
        for task in tasks:
            shard = OpenShard(folder, brief.job, task)
            try:
                while not isinstance(step := shard.advance(), ShardResult):
                    for row in reversed(step):
                        self.asked.append(row.url)
                        reply = self.replies[row.url]
                        shard.record(row.index, reply if isinstance(reply, Failure) else process(row, reply))
            finally:
                shard.close()
            report(step)

    def progress(self, progress):
        pass

    def notice(self, text):
        pass

    def download(self, **options):
        return run_download(Settings.of(options), self, self)

    def retry(self, folder):
        return run_retry(str(folder), TRANSIENT, {}, self, self)

    def repair(self, folder, **options):
        return run_repair(str(folder), {}, self, engine=self, **options)
