"""What Ray and Spark must both do, and the site on which they show it."""

import json
import signal
import subprocess
import sys
import threading

import pytest

from tests.running import environment, fingerprints, picture, run, started, wait_until, write_list
from tests.servers.web import WebServer
from tests.slow.loopback import kill, only_loopback

SHARDS, ROWS = 12, 10
SLOTS = 2
WORKER = "img2shards.execution.child"


def records(text, event):
    found = (json.loads(line) for line in text.splitlines() if line.startswith("{"))
    return [record for record in found if record["event"] == event]


def timeless(summary):
    varying = ("time", "seconds", "output_folder", "limited_by", "remedy")
    return {name: value for name, value in summary.items() if name not in varying}


class Site:
    """While `gate` is shut, two shards finish and each later one waits for a row: both slots stop mid-shard."""

    def __init__(self, server, folder):
        self.server, self.output, self.gate = server, folder / "out", threading.Event()
        self.waiting, self._passes = [], threading.Semaphore(SLOTS)
        urls = [self._serve(number) for number in range(SHARDS * ROWS)]
        self.flags = {"url_list": str(write_list(folder / "list.tsv", urls)), "number_sample_per_shard": ROWS}
        self.flags |= {"caption_col": "caption", "timeout": 600, "log_format": "json", "processes_count": SLOTS}
        self.gate.set()
        (self.summary,) = records(run(**self.flags, output_folder=folder / "local").text, "summary")
        self.tars = fingerprints(folder / "local")
        assert (len(self.tars), self.summary["saved"]) == (SHARDS, SHARDS * (ROWS - 1))
        self.flags["output_folder"] = str(self.output)
        server.requests.clear()

    def _serve(self, number):
        def held(request):
            if not (self.gate.is_set() or self._passes.acquire(blocking=False)):
                self.waiting.append(number)
                while not self.gate.is_set():
                    request.sleep(0.05)
            request.reply(picture(number))

        if number % ROWS == 5:
            return self.server.route(f"/{number}.jpg", held)
        return self.server.add(f"/{number}.jpg", picture(number), 404 if number % ROWS == 7 else 200)

    def wait_until_held(self, process):
        """Until the driver shows the held shards' other rows as done, which only live progress can tell it."""
        seen = ""
        for line in process.stdout:
            seen += line
            if any(each["rows"] == SLOTS * (2 * ROWS - 1) for each in records(line, "progress")):
                return
        raise AssertionError(seen)


class EngineSuite:
    """A subclass gives the attributes used here, and the fixtures `local` and `two_nodes`: each an environment."""

    @pytest.fixture
    def namespace(self):
        with only_loopback() as namespace:
            yield namespace

    @pytest.fixture
    def site(self, namespace, tmp_path):
        with WebServer() as server:
            site = Site(server, tmp_path)
            site.flags["distributor"] = self.distributor
            yield site

    def test_a_local_cluster_stops_on_a_signal_and_the_same_command_resumes(self, site, local, namespace):
        site.gate.clear()
        with started(**site.flags, env=local) as process:
            site.wait_until_held(process)
            assert namespace.listening_addresses() == {"127.0.0.1"}
            process.send_signal(self.signal)
            assert process.wait() == 128 + self.signal
            wait_until(lambda: not namespace.processes())
            assert "Traceback" not in process.stdout.read()
        site.gate.set()
        run(**site.flags, env=local)
        assert fingerprints(site.output) == site.tars
        assert site.server.count() == SHARDS * ROWS + SLOTS
        wait_until(lambda: not namespace.processes())

    def test_a_signal_while_a_local_cluster_starts_leaves_no_process(self, site, local, namespace):
        with started(**site.flags, env=local) as process:
            wait_until(lambda: namespace.processes(self.daemon))
            process.terminate()
            assert process.wait() == 143
            wait_until(lambda: not namespace.processes())

    def test_the_death_of_a_node_changes_neither_the_tars_nor_the_summary(self, site, two_nodes, namespace):
        site.gate.clear()
        with started(**site.flags, env=two_nodes) as process:
            site.wait_until_held(process)
            assert namespace.listening_addresses() == {"127.0.0.1"}
            victims = self.one_node(namespace)
            assert len(namespace.processes(WORKER)) == SLOTS
            assert len(victims & namespace.processes(WORKER)) == 1
            kill(victims)
            site.gate.set()
            text = process.stdout.read()
            assert process.wait() == 0, text
        assert fingerprints(site.output) == site.tars
        assert timeless(*records(text, "summary")) == timeless(site.summary), (text, site.summary)
        assert site.server.count() == SHARDS * ROWS + 1

    def test_the_other_commands_run_on_the_cluster_and_give_the_same_files(self, site, two_nodes, tmp_path):
        folder, cluster = tmp_path / "local", {"distributor": self.distributor, "env": two_nodes, "cwd": tmp_path}
        shuffle = {"shuffle": True, "shard_count": 3}
        run("reshard", folder, tmp_path / "here", **shuffle)
        run("index", tmp_path / "here", "--dali")
        run("reshard", "local", "there", **shuffle, work_dir="scratch", **cluster)
        run("index", "there", "--dali", **cluster)
        run("annotate", tmp_path / "here", step="measures")
        run("annotate", "there", step="measures", **cluster)
        for pattern in ("*.tar", "*.idx", "s*.json", "*.pq"):
            assert fingerprints(tmp_path / "there", pattern) == fingerprints(tmp_path / "here", pattern) != {}

        (tmp_path / "there/00001.tar").write_bytes((tmp_path / "there/00001.tar").read_bytes()[::-1])
        assert "00001.tar does not have its recorded SHA-256" in run("verify", "there", **cluster, expect=1).text
        (folder / "00004.tar").unlink()
        assert "Repaired 1 shard: 00004." in run("verify", folder, "--repair", **cluster).text
        assert fingerprints(folder) == site.tars
        site.server.add("/17.jpg", picture(17))
        assert "Recovered 1 image" in run("retry", folder, reasons="http_404", **cluster).text

    def test_a_script_keeps_its_cluster_through_an_interrupt_and_an_error(self, site, two_nodes, namespace, tmp_path):
        path = tmp_path / "no_main_guard.py"
        path.write_text(SCRIPT.format(start=self.start_cluster, probe=self.use_cluster, flags=site.flags))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        job = site.output / "_img2shards" / "job.json"

        def next_word():
            seen = ""
            for line in script.stdout:
                seen += line
                if line.startswith("SCRIPT "):
                    return line.removeprefix("SCRIPT ").strip()
            raise AssertionError(seen)

        def go_on():
            print(file=script.stdin, flush=True)

        site.gate.clear()
        with subprocess.Popen([sys.executable, path], env=environment(two_nodes), cwd=tmp_path, **pipes) as script:
            try:
                wait_until(lambda: len(site.waiting) == SLOTS, 300)
                script.send_signal(signal.SIGINT)
                assert next_word() == "KeyboardInterrupt"
                wait_until(lambda: not namespace.processes(WORKER))

                go_on()
                wait_until(lambda: len(site.waiting) == 2 * SLOTS)
                ours = job.read_text()
                job.with_name("other").write_text(json.dumps(json.loads(ours) | {"job_id": "another"}))
                job.with_name("other").replace(job)
                site.gate.set()
                error = next_word()
                assert error.startswith("UsageError On ")
                assert f"{site.output} holds another job here, so it is not shared with the driver" in error
                wait_until(lambda: not namespace.processes(WORKER))

                job.write_text(ours)
                go_on()
                assert next_word() == f"saved {site.summary['saved']}"
                go_on()
                assert next_word() == "cluster 42"
            finally:
                script.kill()
        assert fingerprints(site.output) == site.tars


SCRIPT = """
import signal
import img2shards

{start}
signal.signal(signal.SIGINT, signal.default_int_handler)
for _ in range(3):
    try:
        print("SCRIPT saved", img2shards.download(**{flags!r}).saved, flush=True)
    except (KeyboardInterrupt, img2shards.UsageError) as error:
        print("SCRIPT", type(error).__name__, error, flush=True)
    input()
print("SCRIPT cluster", {probe}, flush=True)
"""
