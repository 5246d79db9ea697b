"""A download as work for the engine. The parent process imports this too, so it imports little."""

import asyncio
import gc
from typing import ClassVar

from img2shards.downloader.worker.work import WorkerSettings
from img2shards.execution.child import Parent
from img2shards.storage.disk import storage_errors


class DownloadWork(WorkerSettings):
    uses_pandas: ClassVar[bool] = False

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
