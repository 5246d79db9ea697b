"""A download as work for the engine."""

import asyncio
import gc
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from img2shards.execution.child import Parent
from img2shards.folder.job.record import Job
from img2shards.options.fetch import FetchOptions
from img2shards.options.images import ImageOptions
from img2shards.options.job import HashOptions, StorageOptions
from img2shards.storage.disk import storage_errors

if TYPE_CHECKING:
    from img2shards.downloader.reuse import OldFolder


class WorkerStatus(NamedTuple):
    """What a worker says of itself with every heartbeat."""

    busy: bool
    bottleneck: str | None = None
    host: str = ""
    long_wait: float = 0.0
    """The seconds for which `host` has told it to stay away, if it has nothing else to do and that is too long."""
    wants_host_sample: bool = False


@dataclass(frozen=True)
class DownloadWork:
    """All that a worker needs to know, apart from its shards. A task's payload is a ShardTask."""

    url: str
    storage: StorageOptions
    job: Job
    images: ImageOptions
    hashes: HashOptions
    fetch: FetchOptions
    saved_urls: tuple[str, ...] = ()
    """URLs that gave a sample in an earlier run, by which to tell whether the network is up."""
    host_sample: str | None = None
    """The file in which the parent puts hosts from all over the list, once a worker wants them."""
    reuse: "OldFolder | None" = None
    """With it, each payload is a ReusingTask."""
    uses_numpy: ClassVar[bool] = False

    def serve(self, parent: Parent) -> None:
        try:
            import uvloop
        except ImportError:
            loop = asyncio.new_event_loop()
        else:
            loop = uvloop.new_event_loop()
        with storage_errors(self.url):
            loop.run_until_complete(self._serve(parent))

    async def _serve(self, parent: Parent) -> None:
        # The parent process needs neither aiohttp nor Pillow.
        from img2shards.downloader.worker.loop import DownloadWorker

        worker = DownloadWorker(self, parent)
        # Start-up objects live for ever, and requests make few cycles: spare the collector both.
        gc.freeze()
        gc.set_threshold(20_000, 10, 10)
        loop = asyncio.get_running_loop()
        parent.listen(lambda message: loop.call_soon_threadsafe(worker.receive, message))
        await worker.run()
