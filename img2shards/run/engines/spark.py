"""Run batches of shards as Spark jobs of one task each, side by side, so that no job waits for another's stragglers."""

import os
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any

from pyspark import SparkConf, SparkContext
from pyspark.sql.utils import is_remote

from img2shards.errors import Img2ShardsError, TemporaryError, UsageError
from img2shards.machine import usable_cores
from img2shards.run.engines.batch import Batch, Finished, run_batch
from img2shards.run.engines.driver import drive
from img2shards.run.engines.signals import keeping_handlers
from img2shards.run.messages import Brief, Notice, Report
from img2shards.store.shard.open_shard import ShardTask

_STOP_SECONDS = 5.0
_LOCAL = {
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    "spark.log.level": "ERROR",
}


def run_on_spark(brief: Brief, tasks: Iterator[ShardTask], report: Report, *, subjob_size: int) -> None:
    if is_remote():
        raise UsageError("--distributor pyspark needs a classic session: Spark Connect cannot run RDD jobs.")
    theirs = SparkContext._active_spark_context
    cluster = _SparkCluster(theirs or _start(brief.run.processes_count or usable_cores(), report))
    try:
        if cluster.setting("spark.speculation", "false").lower() == "true":
            raise UsageError("Spark's speculation would give a shard two writers. Set spark.speculation to false.")
        drive(cluster, brief, tasks, report, most_shards=subjob_size)
    finally:
        # A signal may have cut this thread's conversation with the JVM short, and the JVM may be gone.
        closer = threading.Thread(target=cluster.close, args=(theirs is None,), daemon=True)
        closer.start()
        closer.join(2 * _STOP_SECONDS)


def _start(local_cores: int, report: Report) -> Any:
    settings = SparkConf().setIfMissing("spark.app.name", "img2shards")
    submitted = "PYSPARK_GATEWAY_PORT" in os.environ or "--master" in os.environ.get("PYSPARK_SUBMIT_ARGS", "")
    if not submitted:
        report(Notice(f"No Spark session is active, so this run starts a local one with {local_cores} cores."))
        os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
        os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
        settings.setMaster(f"local[{local_cores},4]").setAll(list(_LOCAL.items()))
    try:
        # Only once it is up does the JVM end with this process. A cluster's queue, which comes next, may take long.
        with keeping_handlers(hold=True):
            SparkContext._ensure_initialized(conf=settings)
        with keeping_handlers():
            return SparkContext(conf=settings)
    except Exception as error:  # py4j has a tree of its own.
        raise UsageError(f"Spark did not start. It needs Java, on PATH or under JAVA_HOME. {error}") from error


class _SparkCluster:
    def __init__(self, context: Any) -> None:
        self._context, self._tag = context, f"img2shards-{uuid.uuid4().hex}"
        self._running: set[Future[Finished]] = set()
        self.driver_host = self.setting("spark.driver.host", "127.0.0.1")
        self.cores_per_task = max(1, int(float(self.setting("spark.task.cpus", "1"))))

    def setting(self, name: str, default: str) -> str:
        return str(self._context.getConf().get(name, default))

    def slots(self) -> int:
        try:
            return max(1, int(self._context.defaultParallelism) // self.cores_per_task)
        except Exception as error:
            raise self.explain(error) from error

    def submit(self, batch: Batch) -> Future[Finished]:
        future: Future[Finished] = Future()
        self._running.add(future)
        future.add_done_callback(self._running.discard)
        threading.Thread(target=self._run_job, args=([batch], future), daemon=True).start()
        return future

    def _run_job(self, parcel: list[Batch], future: Future[Finished]) -> None:
        context, cores = self._context, self.cores_per_task
        try:
            context.addJobTag(self._tag)
            context.setJobDescription(f"img2shards: from shard {parcel[0].tasks[0].number}")
            # A broadcast waits on disk. Rows within the task would fill the driver's heap, and Python's too.
            shared = context.broadcast(parcel.pop())
            try:
                (finished,) = context.parallelize([0], 1).map(lambda _: run_batch(shared.value, cores)).collect()
            finally:
                with suppress(Exception):
                    shared.destroy()
            future.set_result(finished)
        except Exception as error:
            future.set_exception(error)

    def explain(self, error: BaseException) -> Img2ShardsError:
        text = "\n".join(line for line in str(error).splitlines() if not line.startswith("\t")).strip()
        if "Traceback (most recent call last)" in text:
            return Img2ShardsError(f"A Spark task failed. Does every executor have this version of img2shards?\n{text}")
        return TemporaryError(f"Spark gave a job up: {text}")

    def close(self, stop: bool) -> None:
        deadline = time.monotonic() + _STOP_SECONDS
        with suppress(Exception):
            # Again and again, since a job may be on its way to the scheduler.
            while self._running and time.monotonic() < deadline:
                self._context.cancelJobsWithTag(self._tag)
                wait(self._running.copy(), 0.2)
            if stop:
                self._context.stop()
