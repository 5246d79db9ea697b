"""Run batches of shards as Ray tasks of one CPU each."""

import logging
import os
import re
import socket
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from img2shards.errors import Img2ShardsError, TemporaryError, UsageError, import_extra
from img2shards.execution.cluster.batch import Batch, BatchResult, run_batch
from img2shards.execution.cluster.driver import Cluster, default_variables

_DEATHS_PER_TASK = 10
_CONNECT_SECONDS = 20.0
_CANCEL_SECONDS = 3.0
_STORE_BYTES = 256 << 20
_ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
"""Ray reads the first when it is imported, on Linux too."""
_QUIET = {"logging_level": logging.ERROR, "log_to_driver": False}


@contextmanager
def ray_cluster(local_cores: int, notify: Callable[[str], None]) -> Iterator[Cluster]:
    address = _known_address()
    with ExitStack() as stack:
        with default_variables({} if address else _ON_LOOPBACK):
            ray = import_extra("ray", "ray", "--distributor ray")
            if not ray.is_initialized():
                logging.getLogger("ray").setLevel(logging.ERROR)
                # Stops the cluster if it was started here, and otherwise only disconnects.
                stack.callback(ray.shutdown)
                notify(_join(ray, address) if address else _start(ray, local_cores))
        cluster = _RayCluster(ray)
        stack.callback(cluster.cancel)
        yield cluster


def _known_address() -> str | None:
    """Where `ray.init` is documented to look. Its "auto" would also join another script's private instance."""
    left_by_ray_start = Path(os.getenv("RAY_TMPDIR") or os.getenv("TMPDIR") or "/tmp", "ray", "ray_current_cluster")
    address = os.getenv("RAY_ADDRESS") or (left_by_ray_start.is_file() and left_by_ray_start.read_text().strip())
    return address if address and address != "local" else None


def _join(ray: Any, address: str) -> str:
    try:
        if head := re.fullmatch(r"\[?([^/]+?)\]?:(\d+)", address):  # Ray itself would try for many minutes.
            socket.create_connection((head[1], int(head[2])), _CONNECT_SECONDS).close()
        ray.init(address=address, **_QUIET)
    except OSError as error:
        raise TemporaryError(
            f"Cannot reach the Ray cluster at {address}: {error}. Start it, or set RAY_ADDRESS=local."
        ) from error
    return f"Joined the Ray cluster at {address}."


def _start(ray: Any, cores: int) -> str:
    if ray.util.get_node_ip_address() not in ("127.0.0.1", "::1"):
        raise UsageError(
            "No Ray cluster is running, and one started now would be open to the network, as it is when a script has "
            "imported Ray. Call ray.init() or run ray start --head first, or leave --distributor out."
        )
    ray.init("local", num_cpus=cores, object_store_memory=_STORE_BYTES, include_dashboard=False, **_QUIET)
    return f"No Ray cluster is running, so this run starts a local one with {cores} CPUs."


class _RayCluster:
    cores_per_task = 1
    max_shards: int | None = None

    def __init__(self, ray: Any) -> None:
        self._ray = ray
        self.driver_host: str = ray.util.get_node_ip_address()
        self._task = ray.remote(num_cpus=self.cores_per_task, max_retries=_DEATHS_PER_TASK)(run_batch)
        self._running: dict[Future[BatchResult], Any] = {}

    def slots(self) -> int:
        return int(self._ray.cluster_resources().get("CPU", 0))

    def submit(self, batch: Batch) -> Future[BatchResult]:
        reference = self._task.remote(batch, self.cores_per_task)
        future: Future[BatchResult] = reference.future()
        self._running[future] = reference
        # Ray keeps a task's rows for as long as its reference lives.
        future.add_done_callback(self._running.pop)
        return future

    def explain(self, error: BaseException) -> Img2ShardsError:
        if isinstance(error, self._ray.exceptions.RayTaskError):
            return Img2ShardsError(f"A Ray task failed. Does every node have this version of img2shards?\n{error}")
        return TemporaryError(f"Ray gave a task up: {error}")

    def cancel(self) -> None:
        running = self._running.copy()
        for reference in running.values():
            with suppress(Exception):  # The cluster may be gone, and the error that ended the run matters more.
                self._ray.cancel(reference, force=True)
        wait(running, _CANCEL_SECONDS)
