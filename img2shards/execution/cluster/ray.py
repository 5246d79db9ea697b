"""Run batches of shards as Ray tasks of one CPU each."""

import logging
import re
import socket
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import ray

from img2shards.errors import Img2ShardsError, TemporaryError
from img2shards.execution.cluster import ray_internals
from img2shards.execution.cluster.batch import Batch, BatchResult, run_batch
from img2shards.execution.cluster.driver import Cluster
from img2shards.execution.cluster.signals import keeping_handlers

_DEATHS_PER_TASK = 10
_CONNECT_SECONDS = 20.0
_CANCEL_SECONDS = 3.0
_STORE_BYTES = 256 << 20


@contextmanager
def ray_cluster(local_cores: int, notify: Callable[[str], None]) -> Iterator[Cluster]:
    with ExitStack() as stack:
        if not ray.is_initialized():
            # Stops the cluster if it was started here, and otherwise only disconnects.
            stack.callback(ray.shutdown)
            with keeping_handlers(), ray_internals.without_sigterm_handler():
                notify(_connect(local_cores))
        cluster = _RayCluster()
        stack.callback(cluster.cancel)
        yield cluster


def _connect(local_cores: int) -> str:
    quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
    address = ray_internals.known_address()
    if address not in (None, "local"):
        try:
            # Ray itself would try for many minutes, deaf to signals for most of them.
            if head := re.fullmatch(r"\[?([^/]+?)\]?:(\d+)", address):
                socket.create_connection((head[1], int(head[2])), _CONNECT_SECONDS).close()
            ray.init(address=address, **quiet)
        except OSError as error:
            raise TemporaryError(
                f"Cannot reach the Ray cluster at {address}: {error}. Start it, or set RAY_ADDRESS=local."
            ) from error
        return f"Joined the Ray cluster at {address}."
    with ray_internals.on_loopback_only(), keeping_handlers(hold=True):
        ray.init("local", num_cpus=local_cores, object_store_memory=_STORE_BYTES, include_dashboard=False, **quiet)
    return f"No Ray cluster is running, so this run starts a local one with {local_cores} CPUs."


class _RayCluster:
    cores_per_task = 1
    max_shards: int | None = None

    def __init__(self) -> None:
        self.driver_host: str = ray.util.get_node_ip_address()
        self._task = ray.remote(num_cpus=self.cores_per_task, max_retries=_DEATHS_PER_TASK)(run_batch)
        self._running: dict[Future[BatchResult], Any] = {}

    def slots(self) -> int:
        return int(ray.cluster_resources().get("CPU", 0))

    def submit(self, batch: Batch) -> Future[BatchResult]:
        reference = self._task.remote(batch, self.cores_per_task)
        future: Future[BatchResult] = reference.future()
        self._running[future] = reference
        # Ray keeps a task's rows for as long as its reference lives.
        future.add_done_callback(self._running.pop)
        return future

    def explain(self, error: BaseException) -> Img2ShardsError:
        if isinstance(error, ray.exceptions.RayTaskError):
            return Img2ShardsError(f"A Ray task failed. Does every node have this version of img2shards?\n{error}")
        return TemporaryError(f"Ray gave a task up: {error}")

    def cancel(self) -> None:
        running = self._running.copy()
        for reference in running.values():
            with suppress(Exception):  # The cluster may be gone, and the error that ended the run matters more.
                ray.cancel(reference, force=True)
        wait(running, _CANCEL_SECONDS)
