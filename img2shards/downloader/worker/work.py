"""What passes between a download's parent process and its workers."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from img2shards.folder.job.record import Job
from img2shards.options.fetch import FetchOptions
from img2shards.options.images import ImageOptions
from img2shards.options.job import HashOptions, StorageOptions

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
class WorkerSettings:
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
