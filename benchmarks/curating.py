"""How well and how fast a folder is cleaned, and how the search for copies grows with its rows."""

import argparse
import json
import shutil
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image, ImageEnhance

import img2shards
from benchmarks.measure import IMG2SHARDS, measure
from benchmarks.site import Site
from img2shards.curate.near_duplicates import group_numbers
from tests.curate.pictures import COPIES, available_kinds, garment, saved

_ROOT = Path(__file__).parents[1]
_CLEANVISION = (_ROOT / ".venv-cleanvision/bin/python", _ROOT / "benchmarks/cleanvision_job.py")
_TURNS = (None, *Image.Transpose)
_SHARD_ROWS = 10_000


def _write_copies(folder: Path, path: Path) -> None:
    """A turned or mirrored photo counts as another picture, as it does for both tools."""
    photo = Image.open(path).convert("RGB")
    for number, turn in enumerate(_TURNS):
        image, name = photo if turn is None else photo.transpose(turn), f"{folder}/{path.stem}.{number}"
        image.save(f"{name} original.jpg", quality=95)
        image.reduce(2).save(f"{name} halved.jpg", quality=90)
        image.save(f"{name} coarse.jpg", quality=60)
        image.save(f"{name} lossless.png", compress_level=1)
        image.save(f"{name} converted.webp", method=0)
        ImageEnhance.Brightness(image).enhance(1.1).save(f"{name} brightened.jpg", quality=90)


def _print_row(tool: str, seconds: float, kept: Iterable[str], pictures: int, files: int) -> None:
    names = [Path(path).name for path in kept]
    left = len({name.partition(" ")[0] for name in names})
    found, removed = (files - len(names)) - (pictures - left), files - len(names)
    figures = f"{seconds:.1f} | {found / (files - pictures):.2%} | {found / removed:.2%} | {pictures - left}"
    print(f"| {tool} | {figures} |", flush=True)


def cleaning(site: Site, arguments: argparse.Namespace) -> None:
    (copies := site.scratch / "copies").mkdir()
    photos = sorted(arguments.photos.glob("*.jp*g"))
    with ProcessPoolExecutor() as pool:
        list(pool.map(partial(_write_copies, copies), photos))
    pictures, files = len(photos) * len(_TURNS), len(list(copies.iterdir()))
    tars, loose, clean = (site.scratch / name for name in ("tars", "loose", "clean"))
    flags = ("--allow_local_files", "--resize_mode", "keep_ratio", "--number_sample_per_shard", 1000)
    measure(site, (IMG2SHARDS, copies, "--output_folder", tars, *flags))
    measure(site, (IMG2SHARDS, "reshard", tars, loose, "--output_format", "files"))
    urls = {row["key"]: row["url"] for row in img2shards.open_dataset(tars).metadata(["key", "url"]).to_pylist()}

    def seconds(*commands: Sequence[object]) -> float:
        shutil.rmtree(clean, ignore_errors=True)
        return sum(measure(site, command).seconds for command in commands)

    annotate = (IMG2SHARDS, "annotate", tars, "--step", "measures")
    reshard = (IMG2SHARDS, "reshard", tars, clean, "--drop_junk", "--drop_near_duplicates")
    turns: dict[str, list[Sequence[object]]] = {"annotate and reshard": [annotate, reshard], "reshard alone": [reshard]}
    turns |= {} if arguments.alone else {"cleanvision": [(*_CLEANVISION, loose, clean)]}
    times: dict[str, list[float]] = {tool: [] for tool in turns}
    kept = {}
    for _ in range(arguments.repeats):
        measure(site, (*annotate, "--remove"))
        for tool, commands in turns.items():
            times[tool].append(seconds(*commands))
            theirs = [path.stem for path in clean.glob("*.jpg")]
            kept[tool] = theirs or img2shards.open_dataset(clean).metadata(["key"])["key"].to_pylist()
    print(f"\n## Cleaning {files:,} files: {pictures:,} pictures, each with five altered copies\n")
    print("| Tool | Seconds | Recall | Precision | Pictures lost |\n|---|---|---|---|---|")
    for tool in turns:
        _print_row(tool, statistics.median(times[tool]), (urls[key] for key in kept[tool]), pictures, files)
    junk = img2shards.reshard(tars, site.scratch / "unwritten", drop_junk=True, dry_run=True, log_format="none").junk
    print(f"Called junk: {junk}", flush=True)
    for folder in (copies, tars, loose, clean):
        shutil.rmtree(folder)


def _hex(values: np.ndarray) -> pa.Array:
    return pa.array(np.frombuffer(values.astype(">u8").tobytes().hex().encode(), "S16")).cast(pa.string())


def _write_metadata(folder: Path, rows: int) -> np.ndarray:
    """A tenth share one hash, as blanks do, and a fifth are two bits from another. A dry run opens no tar."""
    chance = np.random.default_rng(0)
    hashes = chance.integers(2**64, size=rows, dtype=np.uint64)
    flips = np.uint64(1) << chance.integers(64, size=(2, rows // 5), dtype=np.uint64)
    hashes[: rows // 5] = hashes[-rows // 5 :] ^ flips[0] ^ flips[1]
    hashes[rows // 5 : rows * 3 // 10] = 0
    chance.shuffle(hashes)
    folder.mkdir()
    for shard, part in enumerate(hashes.reshape(-1, _SHARD_ROWS)):
        columns = {"key": [f"{shard:05d}{row:04d}" for row in range(_SHARD_ROWS)], "status": ["success"] * _SHARD_ROWS}
        columns |= dict.fromkeys(("original_width", "original_height"), chance.integers(64, 2000, _SHARD_ROWS))
        pq.write_table(pa.table(columns | {"sha256": _hex(part), "phash": _hex(part)}), folder / f"{shard:05d}.parquet")
        (folder / f"{shard:05d}.tar").write_bytes(bytes(1024))
        marker = {"count": _SHARD_ROWS, "successes": _SHARD_ROWS, "status_dict": {"success": _SHARD_ROWS}}
        (folder / f"{shard:05d}_stats.json").write_text(json.dumps(marker))
    return hashes


def many_hashes(site: Site, arguments: argparse.Namespace) -> None:
    print("\n## Choosing among 1 and 10 million samples\n")
    folders = {rows: site.scratch / f"hashes-{rows}" for rows in (10**6, 10**7)}
    for rows, folder in folders.items():
        hashes = _write_metadata(folder, rows)
        print(f"The search for near hashes among {rows:,}: {_cpu_seconds(group_numbers, hashes, 4):.1f} s", flush=True)
    flags = (site.scratch / "none", "--drop_duplicates", "--dry_run")
    small, large = (measure(site, (IMG2SHARDS, "reshard", each, *flags)) for each in folders.values())
    print(
        f"--drop_duplicates: {large.growth_from(small)}. {(site.scratch / 'command.log').read_text().splitlines()[-2]}"
    )
    for folder in folders.values():
        shutil.rmtree(folder)


def _cpu_seconds(function: Callable[..., object], *arguments: object) -> float:
    start = time.process_time()
    function(*arguments)
    return time.process_time() - start


def _all_pairs(hashes: np.ndarray) -> None:
    for at, value in enumerate(hashes):
        np.flatnonzero(np.bitwise_count(hashes[:at] ^ value) <= 4)


def tight_cluster(site: Site, arguments: argparse.Namespace) -> None:
    print("\n## 20,000 hashes in one cluster\n\n| Bits flipped | Search, against only comparing all pairs |\n|---|---|")
    for flips in (3, 4, 6, 8, 12, 20):
        hashes = np.bitwise_xor.reduce(
            np.uint64(1) << np.random.default_rng(0).integers(64, size=(flips, 20_000), dtype=np.uint64)
        )
        ours, theirs = _cpu_seconds(group_numbers, hashes, 4), _cpu_seconds(_all_pairs, hashes)
        print(f"| {flips} | {ours / theirs:.2f}× ({ours:.2f} s) |", flush=True)


def _clean_pictures(site: Site, images: Iterable[tuple[str, bytes]], *rules: str) -> list[str]:
    """The names of those that stay."""
    files, tars, clean = (site.scratch / name for name in ("files", "tars", "clean"))
    files.mkdir()
    for name, data in images:
        (files / f"{name}.jpg").write_bytes(data)
    measure(
        site,
        (
            IMG2SHARDS,
            files,
            "--output_folder",
            tars,
            "--allow_local_files",
            "--measure",
            "--number_sample_per_shard",
            1000,
        ),
    )
    measure(site, (IMG2SHARDS, "reshard", tars, clean, *rules))
    names = [Path(url).stem for url in img2shards.open_dataset(clean).metadata(["url"])["url"].to_pylist()]
    for folder in (files, tars, clean):
        shutil.rmtree(folder)
    return names


def plain_pictures(site: Site, arguments: argparse.Namespace) -> None:
    """Product shots, text cards, line drawings and small objects on white, which all hash much alike."""
    count, kinds = 40, available_kinds()
    print(f"\n## {count} pictures of each kind, each with five altered copies\n")
    images = (
        (f"{kind}_{number}_{version}", copy(image))
        for kind, make in kinds.items()
        for number, image in enumerate(map(make, range(count)))
        for version, copy in enumerate([saved, *COPIES.values()])
    )
    kept = [name.split("_") for name in _clean_pictures(site, images, "--drop_junk", "--drop_near_duplicates")]
    print("| Kind | Pictures lost | Copies found |\n|---|---|---|")
    for kind in kinds:
        numbers = [number for name, number, _ in kept if name == kind]
        missed = (len(numbers) - len(set(numbers))) / (count * len(COPIES))
        print(f"| {kind} | {count - len(set(numbers))} | {1 - missed:.1%} |", flush=True)


def fashion(site: Site, arguments: argparse.Namespace) -> None:
    images = ((str(number), saved(garment(number), "PNG")) for number in range(10_000))
    dropped = 10_000 - len(_clean_pictures(site, images, "--drop_near_duplicates"))
    print(f"\n## Fashion-MNIST\n\n--drop_near_duplicates drops {dropped:,} of its 10,000 test images.")


CHECKS: dict[str, Callable[[Site, argparse.Namespace], None]] = {
    "cleaning": cleaning,
    "plain-pictures": plain_pictures,
    "fashion": fashion,
    "tight-cluster": tight_cluster,
    "many-hashes": many_hashes,
}
