"""The benchmark's command line. It moves itself into namespaces whose only network is loopback."""

import argparse
import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import curating, networks, ranks, savings, scale, speed
from benchmarks.site import MIXES, build_site, serving
from benchmarks.workloads import WORKLOADS

_INSIDE = "IMG2SHARDS_BENCHMARK_ISOLATED"


def _arguments() -> argparse.Namespace:
    names = [*WORKLOADS, *networks.CASES, *scale.CHECKS, *savings.CHECKS, *ranks.CHECKS, *curating.CHECKS]
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("--photos", type=Path, default=Path("../shared/photos"), help="a folder of JPEG photos")
    parser.add_argument("--mix", choices=MIXES, default="photos", help="those photos, or the web's sizes and formats")
    parser.add_argument("--only", nargs="+", choices=names, default=names, metavar="NAME", help=", ".join(names))
    parser.add_argument("--repeats", type=int, default=3, help="runs of each tool; the median is printed")
    parser.add_argument("--threads", type=int, nargs="+", help="img2dataset's thread counts to try")
    parser.add_argument("--alone", action="store_true", help="run img2shards only")
    parser.add_argument("--profile", type=Path, help="also write py-spy's collapsed stacks of img2shards here")
    arguments = parser.parse_args()
    if not any(arguments.photos.glob("*.jp*g")):
        parser.error(f"{arguments.photos} has no JPEG photos. Give a folder of them with --photos.")
    return arguments


def main() -> int:
    arguments = _arguments()
    if _INSIDE not in os.environ:
        unshare = ["unshare", "--net", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
        command = [*unshare, sys.executable, "-m", "benchmarks", *sys.argv[1:]]
        return subprocess.run(command, env=os.environ | {_INSIDE: "1"}, check=False).returncode
    cpuinfo = Path("/proc/cpuinfo").read_text().splitlines()
    model = next((line.partition(": ")[2] for line in cpuinfo if line.startswith("model name")), platform.machine())
    print(f"{len(os.sched_getaffinity(0))} cores of {model}, Python {platform.python_version()}", flush=True)
    with tempfile.TemporaryDirectory(prefix="img2shards-bench-") as scratch:
        site = build_site(arguments.photos, Path(scratch), arguments.mix)
        with serving(site):
            for name in arguments.only:
                if name in WORKLOADS:
                    speed.compare(site, WORKLOADS[name], arguments)
                elif name in networks.CASES:
                    networks.compare(site, networks.CASES[name], arguments)
                elif name in curating.CHECKS:
                    curating.CHECKS[name](site, arguments)
                else:
                    (scale.CHECKS | savings.CHECKS | ranks.CHECKS)[name](site)
    return 0


sys.exit(main())
