"""img2shards verify"""

import dataclasses
import json
import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from img2shards.cli.flags import command
from img2shards.display.terminal import counted, out
from img2shards.machine import keep_arrow_small, usable_cores
from img2shards.options.commands import VerifyOptions
from img2shards.options.job import RunOptions, StorageOptions
from img2shards.options.settings import GROUPS, REFETCH, pick

if TYPE_CHECKING:
    from img2shards.dataset.verify import Verdict
    from img2shards.downloader.refetch import Repair

_MOST_NAMED = 20
_UNFINISHED = "The download has not reached the end of its list. Run its command again."


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED:,} more (--json lists them)" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more


def _tell_faults(verdict: "Verdict") -> None:
    for stem, faults in verdict.damaged.items():
        out.line(f"Shard {stem} is damaged: {'; '.join(faults)}.")
    if verdict.missing:
        out.line(f"Missing: {counted(len(verdict.missing), 'shard')}: {_some(verdict.missing)}.")
    if verdict.unfinished:
        out.line(_UNFINISHED)


def _tell_verdict(verdict: "Verdict", remedy: str) -> None:
    _tell_faults(verdict)
    sound = verdict.shards - len(verdict.damaged) - len(verdict.missing)
    out.line(f"Sound: {sound:,} of {counted(verdict.shards, 'shard')}, with {counted(verdict.samples, 'sample')}.")
    if verdict.unchecked:
        out.line(
            f"img2dataset records no sizes, so --quick saw only that {verdict.unchecked:,} of them have their files."
        )
    if verdict.damaged or verdict.missing:
        out.line(f"Next: {remedy}")


def _tell_repair(repair: "Repair") -> None:
    _tell_faults(repair.before)
    if repair.before.ok:
        out.line(f"Nothing to repair in {counted(repair.before.shards, 'shard')}.")
    if repair.repaired:
        out.line(f"Repaired {counted(len(repair.repaired), 'shard')}: {_some(repair.repaired)}.")
    if repair.lost:
        named = _some([f"{key} ({reason})" for key, reason in repair.lost])
        out.line(f"Could not restore {counted(len(repair.lost), 'sample')}, now recorded as failed: {named}.")
    if repair.short:
        named = _some([f"{stem} ({count:,})" for stem, count in repair.short.items()])
        out.line(f"Could not restore every sample. These shards have fewer than before: {named}.")
    if repair.altered:
        out.line(
            f"The server now sends another image for {counted(len(repair.altered), 'sample')}: {_some(repair.altered)}."
        )
    if repair.rowless:
        out.line(
            f"Could not restore {counted(len(repair.rowless), 'shard')}, whose rows are lost: {_some(repair.rowless)}. "
            "Pass the list with --url_list."
        )


def _repair(folder: str, checking: VerifyOptions, options: dict[str, Any]) -> bool:
    from img2shards.display.progress import Display, counting
    from img2shards.downloader.refetch import run_repair

    with counting("Verifying") as show, Display(pick(RunOptions, options).log_format) as display:
        repair = run_repair(
            folder, options, display, url_list=checking.url_list, quick=checking.quick, on_verified=show
        )
    if checking.json:
        out.write(json.dumps({"ok": repair.ok} | dataclasses.asdict(repair)) + "\n")
    else:
        _tell_repair(repair)
    return repair.ok


def _check(location: str, checking: VerifyOptions, options: dict[str, Any]) -> bool:
    from img2shards.dataset.verify import REWRITE_ADVICE, verify
    from img2shards.display.progress import counting
    from img2shards.storage.disk import storage_errors
    from img2shards.store.folder import Folder
    from img2shards.store.inventory import Inventory

    folder = Folder(location, pick(StorageOptions, options))
    threads = pick(RunOptions, options).processes_count or 2 * usable_cores()
    with storage_errors(folder.name), counting("Verifying") as show:
        catalog = Inventory.open(folder)
        verdict = verify(catalog, quick=checking.quick, threads=threads, on_progress=show)
    if checking.json:
        out.write(json.dumps({"ok": verdict.ok} | dataclasses.asdict(verdict)) + "\n")
    elif not catalog.has_job:
        _tell_verdict(verdict, "run the command that made the folder, with img2shards in place of img2dataset.")
    elif catalog.job.resharded is not None:
        _tell_verdict(verdict, REWRITE_ADVICE)
    else:
        _tell_verdict(verdict, f"img2shards verify --repair {shlex.quote(folder.name)}")
    return verdict.ok


@command(
    "verify",
    (VerifyOptions, *GROUPS.values()),
    arguments=[click.Argument(["folder"])],
    only=(*VerifyOptions.declarations(), *REFETCH),
    examples=("img2shards verify cc3m", "img2shards verify --quick --json cc3m", "img2shards verify --repair cc3m"),
)
def verify(folder: str, **options: Any) -> int:
    """Check every shard against its marker, and find missing ones.

    It exits 1 on damage, and reads img2dataset's folders too. The network flags are for --repair.
    """
    checking = pick(VerifyOptions, options)
    others = {name: value for name, value in options.items() if name in REFETCH}
    keep_arrow_small()
    return 0 if (_repair if checking.repair else _check)(folder, checking, others) else 1
