"""Run batches of shards as Ray tasks of one CPU each."""

import logging
import os
import re
import socket
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, suppress
from typing import Any
from unittest.mock import patch

import ray
from ray._private import ray_constants, services, utils

from img2shards.errors import Img2ShardsError, TemporaryError
from img2shards.machine import usable_cores
from img2shards.run.engines.batch import Batch, Finished, run_batch
from img2shards.run.engines.driver import drive
from img2shards.run.engines.signals import keeping_handlers
from img2shards.run.messages import Brief, Notice, Report
from img2shards.store.shard.open_shard import ShardTask

_DEATHS_PER_TASK = 10
_CONNECT_SECONDS = 20.0
_CANCEL_SECONDS = 3.0
_STORE_BYTES = 256 << 20


def run_on_ray(brief: Brief, tasks: Iterator[ShardTask], report: Report) -> None:
    with ExitStack() as stack:
        if not ray.is_initialized():
            # Stops the cluster if it was started here, and otherwise only disconnects.
            stack.callback(ray.shutdown)
            with keeping_handlers(), patch.object(utils, "set_sigterm_handler", create=True):
                report(Notice(_connect(brief.run.processes_count or usable_cores())))
        cluster = _RayCluster()
        stack.callback(cluster.cancel)
        drive(cluster, brief, tasks, report)


def _connect(local_cores: int) -> str:
    quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
    # RAY_ADDRESS, or what `ray start` left. "auto" would also join another script's private instance.
    address = services.get_ray_address_from_environment(None, None)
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
    # Ray's own switch for loopback only, which it reads on import, as its daemons will.
    environment = {ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0", "RAY_USAGE_STATS_ENABLED": "0"}
    with (
        patch.dict(os.environ, environment),
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        keeping_handlers(hold=True),
    ):
        ray.init("local", num_cpus=local_cores, object_store_memory=_STORE_BYTES, include_dashboard=False, **quiet)
    return f"No Ray cluster is running, so this run starts a local one with {local_cores} CPUs."


class _RayCluster:
    cores_per_task = 1

    def __init__(self) -> None:
        self.driver_host: str = ray.util.get_node_ip_address()
        self._task = ray.remote(num_cpus=self.cores_per_task, max_retries=_DEATHS_PER_TASK)(run_batch)
        self._running: dict[Future[Finished], Any] = {}

    def slots(self) -> int:
        return int(ray.cluster_resources().get("CPU", 0))

    def submit(self, batch: Batch) -> Future[Finished]:
        reference = self._task.remote(batch, self.cores_per_task)
        future: Future[Finished] = reference.future()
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
            with suppress(Exception):
                ray.cancel(reference, force=True)
        wait(running, _CANCEL_SECONDS)
