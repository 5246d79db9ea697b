import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from tests.running import environment, fingerprints, run, wait_until
from tests.slow.engine_suite import EngineSuite, records
from tests.slow.loopback import kill

# The namespace is new, so the port is free.
ADDRESS = "127.0.0.1:6379"


class TestRay(EngineSuite):
    distributor = "ray"
    daemon = "raylet/raylet"
    signal = signal.SIGTERM
    start_cluster = "import ray; ray.init()"
    use_cluster = "ray.get(ray.remote(lambda: 42).remote())"

    @pytest.fixture
    def local(self, namespace):
        # pytest's folders are too long for the name of a Unix socket.
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            yield {"RAY_TMPDIR": folder, "RAY_USAGE_STATS_ENABLED": 0, "RAY_ADDRESS": ""}
            kill(namespace.processes())

    @pytest.fixture
    def two_nodes(self, local, namespace, tmp_path):
        command = [Path(sys.executable).with_name("ray"), "start", "--block", "--disable-usage-stats", "--num-cpus=1"]
        command += ["--node-ip-address=127.0.0.1", "--object-store-memory=100000000"]
        head = ["--head", "--include-dashboard=false", "--min-worker-port=11000", "--max-worker-port=11999"]
        second = [f"--address={ADDRESS}", "--min-worker-port=12000", "--max-worker-port=12999"]

        def start(words, log):
            settings = {"stdout": stack.enter_context(log.open("w")), "stderr": subprocess.STDOUT}
            settings["env"] = environment(local | {"PYTHONUNBUFFERED": 1})
            node = stack.enter_context(subprocess.Popen(command + words, **settings))
            stack.callback(node.kill)
            wait_until(lambda: "Ray runtime started" in log.read_text() or node.poll() is not None)
            assert node.poll() is None, log.read_text()
            return psutil.Process(node.pid)

        with ExitStack() as stack:
            start(head, tmp_path / "head.log")
            self.second = start(second, tmp_path / "second.log")
            yield local | {"RAY_ADDRESS": ADDRESS}

    def one_node(self, namespace):
        return {self.second, *self.second.children(recursive=True)}

    def test_a_cluster_that_ray_start_made_is_found_and_left_running(self, site, two_nodes, namespace):
        done = run(**site.flags, env=two_nodes | {"RAY_ADDRESS": ""})
        assert f"Joined the Ray cluster at {ADDRESS}." in [each["message"] for each in records(done.text, "notice")]
        assert fingerprints(site.output) == site.tars
        assert len(namespace.processes(self.daemon)) == 2

    def test_a_cluster_that_is_down_is_exit_75(self, site, local):
        done = run(**site.flags, env=local | {"RAY_ADDRESS": ADDRESS}, expect=75)
        assert f"Cannot reach the Ray cluster at {ADDRESS}" in records(done.text, "error")[0]["message"]
