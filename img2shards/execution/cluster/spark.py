"""Run batches of shards as Spark jobs of one task each, side by side, so that no job waits for another's stragglers."""

import os
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any

from pyspark import SparkConf, SparkContext

from img2shards.errors import Img2ShardsError, TemporaryError, UsageError
from img2shards.execution.cluster.batch import Batch, BatchResult, run_batch
from img2shards.execution.cluster.driver import Cluster, default_variables

_STOP_SECONDS = 5.0
_MARK = "spark.img2shards.run"
_LOCAL = {
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    "spark.log.level": "ERROR",
}


@contextmanager
def spark_cluster(local_cores: int, max_shards: int, notify: Callable[[str], None]) -> Iterator[Cluster]:
    # getOrCreate does not say whether it made the context, and so whether that is ours to stop. A mark shows it.
    mark = uuid.uuid4().hex
    submitted = "PYSPARK_GATEWAY_PORT" in os.environ or "--master" in os.environ.get("PYSPARK_SUBMIT_ARGS", "")
    try:
        settings = SparkConf().setIfMissing("spark.app.name", "img2shards").set(_MARK, mark)
        if not submitted:
            settings.setMaster(f"local[{local_cores},4]").setAll(list(_LOCAL.items()))
        with default_variables({} if submitted else {"PYSPARK_PYTHON": sys.executable, "SPARK_LOCAL_IP": "127.0.0.1"}):
            cluster = _SparkCluster(SparkContext.getOrCreate(settings), max_shards)
    except Exception as error:  # PySpark, py4j and the launcher each raise their own kinds.
        raise UsageError(
            "Spark did not start. It needs Java, on PATH or under JAVA_HOME, and a classic session, since Spark "
            f"Connect cannot run RDD jobs. {error}"
        ) from error
    ours = cluster.setting(_MARK, "") == mark
    try:
        if ours and not submitted:
            notify(f"No Spark session is active, so this run starts a local one with {local_cores} cores.")
        if cluster.setting("spark.speculation", "false").lower() == "true":
            raise UsageError("Spark's speculation would give a shard two writers. Set spark.speculation to false.")
        yield cluster
    finally:
        cluster.close(stop=ours)


class _SparkCluster:
    def __init__(self, context: Any, max_shards: int | None) -> None:
        self.max_shards = max_shards
        self._context, self._tag = context, f"img2shards-{uuid.uuid4().hex}"
        self._threads: list[threading.Thread] = []
        self.driver_host = self.setting("spark.driver.host", "127.0.0.1")
        self.cores_per_task = max(1, int(float(self.setting("spark.task.cpus", "1"))))

    def setting(self, name: str, default: str) -> str:
        return str(self._context.getConf().get(name, default))

    def slots(self) -> int:
        try:
            return max(1, int(self._context.defaultParallelism) // self.cores_per_task)
        except Exception as error:  # Whatever py4j raises when the JVM is gone.
            raise self.explain(error) from error

    def submit(self, batch: Batch) -> Future[BatchResult]:
        future: Future[BatchResult] = Future()
        # In a list that the thread empties, since a thread keeps its arguments for as long as it runs.
        thread = threading.Thread(target=self._run_job, args=([batch], future), daemon=True)
        self._threads = [*(each for each in self._threads if each.is_alive()), thread]
        thread.start()
        return future

    def _run_job(self, holder: list[Batch], future: Future[BatchResult]) -> None:
        context, cores = self._context, self.cores_per_task
        try:
            context.addJobTag(self._tag)
            context.setJobDescription(f"img2shards: from shard {holder[0].tasks[0].number}")
            # A broadcast waits on disk. Rows within the task would fill the driver's heap, and Python's too.
            shared = context.broadcast(holder.pop())
            try:
                (finished,) = context.parallelize([0], 1).map(lambda _: run_batch(shared.value, cores)).collect()
            finally:
                with suppress(Exception):  # The JVM may be gone, which the job reports itself.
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
        with suppress(Exception):  # The JVM may be gone, and the error that ended the run matters more.
            # Again and again, since a job may be on its way to the scheduler.
            while (running := [each for each in self._threads if each.is_alive()]) and time.monotonic() < deadline:
                self._context.cancelJobsWithTag(self._tag)
                running[0].join(0.2)
            if stop:
                self._context.stop()
