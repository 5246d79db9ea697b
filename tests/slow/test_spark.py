import signal
import sys

import pytest

from tests.running import run, started
from tests.slow.engine_suite import EngineSuite, records

SETTINGS = "--conf spark.ui.enabled=false --conf spark.ui.showConsoleProgress=false --conf spark.driver.host=127.0.0.1"


class TestSpark(EngineSuite):
    distributor = "pyspark"
    daemon = "SparkSubmit"
    signal = signal.SIGINT
    start_cluster = "from pyspark.sql import SparkSession; spark = SparkSession.builder.getOrCreate()"
    use_cluster = "spark.sparkContext.parallelize([40, 2]).sum()"

    @pytest.fixture
    def local(self, tmp_path):
        # Short runs spend more on the JVM's optimising compiler than they gain.
        return {"SPARK_LOCAL_DIRS": tmp_path / "spark", "JAVA_TOOL_OPTIONS": "-XX:TieredStopAtLevel=1"}

    @pytest.fixture
    def two_nodes(self, local):
        """Spark's local-cluster starts a master, and two executors in processes of their own."""
        arguments = f"--master local-cluster[2,1,1024] {SETTINGS} pyspark-shell"
        addresses = dict.fromkeys(("SPARK_LOCAL_IP", "SPARK_LOCAL_HOSTNAME"), "127.0.0.1")
        return local | addresses | {"PYSPARK_SUBMIT_ARGS": arguments, "PYSPARK_PYTHON": sys.executable}

    def one_node(self, namespace):
        executor = min(namespace.processes("CoarseGrainedExecutorBackend"), key=lambda process: process.pid)
        return {executor, *executor.children(recursive=True)}

    def test_speculation_is_refused_before_any_request(self, site, two_nodes):
        arguments = f"--master local[2] --conf spark.speculation=true {SETTINGS} pyspark-shell"
        done = run(**site.flags, env=two_nodes | {"PYSPARK_SUBMIT_ARGS": arguments}, expect=2)
        assert "Set spark.speculation to false" in records(done.text, "error")[0]["message"]
        assert site.server.count() == 0

    def test_an_executor_that_lacks_a_package_is_an_error_that_names_it(self, site, two_nodes, tmp_path):
        (tmp_path / "path" / "img2shards").mkdir(parents=True)
        (tmp_path / "path" / "img2shards" / "__init__.py").write_text("import not_installed")
        python = tmp_path / "python"
        python.write_text(f'#!/bin/sh\ncd {tmp_path / "path"}\nexec {sys.executable} "$@"\n')
        python.chmod(0o755)
        variables = {"PYSPARK_PYTHON": python, "PYSPARK_SUBMIT_ARGS": f"--master local[2] {SETTINGS} pyspark-shell"}
        with started(**site.flags, env=two_nodes | variables) as process:
            (error,) = records(process.stdout.read(), "error")
            assert process.wait() == 1
        assert "Does every executor have this version of img2shards?" in error["message"]
        assert "No module named 'not_installed'" in error["message"]

    def test_a_missing_java_is_named(self, site, local, tmp_path):
        done = run(**site.flags, env=local | {"JAVA_HOME": tmp_path}, expect=2)
        assert "It needs Java" in records(done.text, "error")[0]["message"]

    def test_spark_connect_is_named(self, site, local):
        done = run(**site.flags, env=local | {"SPARK_CONNECT_MODE_ENABLED": 1}, expect=2)
        assert "Spark Connect" in records(done.text, "error")[0]["message"]
