"""Run a command to its end, and measure its whole process tree."""

import os
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.site import Site

IMG2SHARDS = str(Path(sys.executable).with_name("img2shards"))
IMG2DATASET = Path(__file__).parents[1] / ".venv-img2dataset/bin/img2dataset"
_SAMPLE_SECONDS = 0.25
_LONGEST_RUN = 600


@dataclass(frozen=True)
class Usage:
    seconds: float
    """From start to exit, imports included."""
    cpu_seconds: float
    memory: list[float]
    """The tree's PSS in MB, four times a second."""

    @property
    def peak(self) -> float:
        return max(self.memory, default=0)

    def growth_from(self, small: "Usage") -> str:
        return (
            f"{small.seconds:.1f} s to {self.seconds:.1f} s ({self.seconds / small.seconds:.1f}x), "
            f"{small.peak:.0f} MB to {self.peak:.0f} MB ({self.peak / small.peak:.2f}x)"
        )


def _pss(pid: int) -> float:
    total = 0
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.Error):
                total += process.memory_full_info().pss
    return total / 1e6


def measure(site: Site, command: Sequence[object], exit_codes: Sequence[int] = (0,)) -> Usage:
    memory: list[float] = []
    ended = threading.Event()
    log = site.scratch / "command.log"
    # The last run's unwritten pages are not this run's cost.
    os.sync()
    start = time.monotonic()
    with log.open("wb") as output:
        process = subprocess.Popen(list(map(str, command)), env=site.environment(), stdout=output, stderr=output)

    def sample() -> None:
        while not ended.wait(_SAMPLE_SECONDS):
            memory.append(_pss(process.pid))
            if time.monotonic() - start > _LONGEST_RUN:
                process.terminate()

    sampler = threading.Thread(target=sample, daemon=True)
    sampler.start()
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.monotonic() - start
    process.returncode = os.waitstatus_to_exitcode(status)
    ended.set()
    sampler.join()
    if process.returncode not in exit_codes:
        raise SystemExit(f"{command[0]} exited with {process.returncode}:\n{log.read_text()[-3000:]}")
    return Usage(seconds, usage.ru_utime + usage.ru_stime, memory)
