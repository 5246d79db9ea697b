"""Run each tool on one workload, in turns, and print the medians."""

import argparse
import io
import json
import math
import shutil
import statistics
import sys
import tarfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow.parquet as pq
from PIL import Image, ImageChops, ImageOps, ImageStat

from benchmarks.floor import floor_milliseconds
from benchmarks.measure import IMG2DATASET, IMG2SHARDS, Usage, measure
from benchmarks.site import Site
from benchmarks.workloads import Workload, urls

_ROOT = Path(__file__).parents[1]
_DAFT = (_ROOT / ".venv-daft/bin/python", _ROOT / "benchmarks/daft_job.py")
# Shards of 1,000 rows, so that both of img2dataset's processes have work.
_FLAGS = (
    "--output_format",
    "webdataset",
    "--processes_count",
    "2",
    "--retries",
    "0",
    "--number_sample_per_shard",
    "1000",
)


@dataclass(frozen=True)
class Run:
    usage: Usage
    saved: int
    psnr: float | None
    failures: dict[str, int]

    @property
    def rate(self) -> float:
        return self.saved / self.usage.seconds


def _psnr(site: Site, shard: Path) -> float:
    """The median over the site's images, against a full decode with Lanczos, leaving the border out."""
    scores: dict[str, float] = {}
    with tarfile.open(shard) as archive:
        files = {member.name: file.read() for member in archive if (file := archive.extractfile(member))}
    for name in (name for name in files if name.endswith(".json")):
        source = json.loads(files[name])["url"].partition("?row=")[0].replace("=", "/").rpartition("/")[2]
        if source in scores:
            continue
        saved = Image.open(io.BytesIO(files[name.replace(".json", ".jpg")])).convert("RGB")
        original = Image.open(io.BytesIO(site.body(source)))
        # One tool converts colour profiles and the other drops them, so no one reference fits both.
        if "icc_profile" in original.info:
            continue
        reference = original.convert("RGB")
        if sorted(saved.size) != sorted(reference.size):
            reference = ImageOps.contain(reference, saved.size, Image.Resampling.LANCZOS)
        left, top = (saved.width - reference.width) // 2, (saved.height - reference.height) // 2
        inner = saved.crop((left, top, left + reference.width, top + reference.height))
        error = statistics.mean(rms**2 for rms in ImageStat.Stat(ImageChops.difference(inner, reference)).rms)
        scores[source] = 10 * math.log10(255**2 / error) if error else math.inf
    return statistics.median(scores.values())


def _run(site: Site, command: Sequence[object]) -> Run:
    out = site.scratch / "out"
    shutil.rmtree(out, ignore_errors=True)
    usage = measure(site, command)
    if (out / "00000.tar").exists():
        messages = Counter[str]()
        for path in out.glob("*_stats.json"):
            messages.update(json.loads(path.read_text())["status_dict"])
        return Run(usage, messages.pop("success", 0), _psnr(site, out / "00000.tar"), dict(messages))
    images = pq.read_table(out, columns=["jpg"])["jpg"]
    return Run(usage, len(images) - images.null_count, None, {})


def _median(runs: list[Run]) -> Run:
    return sorted(runs, key=lambda run: run.rate)[(len(runs) - 1) // 2]


def _print_row(tool: str, runs: list[Run]) -> None:
    run, rates = _median(runs), sorted(each.rate for each in runs)
    cpu = run.usage.cpu_seconds / max(1, run.saved) * 1000
    print(
        f"| {tool} | {run.saved} | {run.rate:.0f} ({rates[0]:.0f}-{rates[-1]:.0f}) | {cpu:.2f} | "
        f"{max(each.usage.peak for each in runs):.0f} | {'' if run.psnr is None else f'{run.psnr:.1f}'} |",
        flush=True,
    )


def compare(site: Site, workload: Workload, arguments: argparse.Namespace) -> None:
    url_list, out = site.scratch / "urls.txt", site.scratch / "out"
    url_list.write_text("\n".join(urls(site, workload)) + "\n")
    flags = ("--url_list", url_list, "--output_folder", out, *_FLAGS, *workload.flags)
    print(f"\n## {workload.title}: {workload.rows:,} URLs\n", flush=True)
    commands: dict[str, Sequence[object]] = {"img2shards": (IMG2SHARDS, *flags)}
    if workload.variant:
        commands[f"img2shards {workload.variant}"] = (IMG2SHARDS, *flags, workload.variant, True)
    runs: dict[str, list[Run]] = {}
    if not arguments.alone:
        counts = arguments.threads or workload.thread_counts
        trials = {count: _run(site, (IMG2DATASET, *flags, "--thread_count", count)) for count in counts}
        print("img2dataset by thread count:", ", ".join(f"{n}: {run.rate:.0f} images/s" for n, run in trials.items()))
        best = max(trials, key=lambda count: trials[count].rate)
        commands["img2dataset"], runs["img2dataset"] = (IMG2DATASET, *flags, "--thread_count", best), [trials[best]]
        if workload.with_daft and _DAFT[0].exists():
            # Daft trusts only its built-in authorities, so it gets the same URLs without TLS, which favours it.
            plain = site.scratch / "plain-urls.txt"
            plain.write_text(url_list.read_text().replace("https://", "http://"))
            commands["Daft, over plain HTTP"] = (*_DAFT, plain, out)
    for repeat in range(arguments.repeats):
        for tool, command in commands.items():
            if len(runs.setdefault(tool, [])) <= repeat:
                runs[tool].append(_run(site, command))

    print("\n| Tool | Saved | Images/s (range) | CPU ms/image | Peak MB | PSNR dB |\n|---|---|---|---|---|---|")
    for tool in commands:
        _print_row(tool, runs[tool])
    ours = _median(runs["img2shards"])
    if ours.failures:
        print("img2shards's failures:", ours.failures)
    for tool in list(commands)[1:]:
        print(f"img2shards against {tool}: {ours.rate / max(_median(runs[tool]).rate, 1e-9):.2f}x the images/s")
    if not workload.many_hosts and "--skip_reencode" not in workload.flags:
        bodies, spent = [site.body(name) for name in site.images], ours.usage.cpu_seconds * 1000 / ours.saved
        floors = {"Floor": 1.0} | ({} if workload.flags else {"Floor that avoids moire too": 1.5})
        for title, headroom in floors.items():
            floor = floor_milliseconds(bodies, resize=not workload.flags, headroom=headroom)
            print(f"{title}: {floor:.2f} ms/image; img2shards takes {spent / floor:.2f}x")
    if arguments.profile:
        arguments.profile.mkdir(parents=True, exist_ok=True)
        stacks = arguments.profile / ("".join(filter(str.isalnum, workload.title)) + ".txt")
        spy = (Path(sys.executable).with_name("py-spy"), "record", "-s", "--nonblocking", "-f", "raw", "-o", stacks)
        shutil.rmtree(out)
        measure(site, (*spy, "--", *commands["img2shards"]), exit_codes=(0, 1))
