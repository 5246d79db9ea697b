"""img2shards verify"""

import dataclasses
import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from img2shards import api
from img2shards.cli.flags import command
from img2shards.display.terminal import counted, out
from img2shards.options.commands import VerifyOptions
from img2shards.options.job import RunOptions
from img2shards.options.settings import pick

if TYPE_CHECKING:
    from img2shards.dataset.verify import VerifyResult
    from img2shards.downloader.repair import RepairResult

_MOST_NAMED = 20
_UNFINISHED = "The download has not reached the end of its list. Run its command again."


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED:,} more (--json lists them)" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more


def _tell_faults(verdict: "VerifyResult") -> None:
    for stem, faults in verdict.damaged.items():
        out.line(f"Shard {stem} is damaged: {'; '.join(faults)}.")
    if verdict.missing:
        out.line(f"Missing: {counted(len(verdict.missing), 'shard')}: {_some(verdict.missing)}.")
    if verdict.unfinished:
        out.line(_UNFINISHED)


def _tell_verdict(verdict: "VerifyResult") -> None:
    _tell_faults(verdict)
    sound = verdict.shards - len(verdict.damaged) - len(verdict.missing)
    out.line(f"Sound: {sound:,} of {counted(verdict.shards, 'shard')}, with {counted(verdict.samples, 'sample')}.")
    if verdict.unchecked:
        out.line(
            f"img2dataset records no sizes, so --quick saw only that {verdict.unchecked:,} of them have their files."
        )
    if verdict.advice:
        out.line(f"Next: {verdict.advice}")


def _tell_repair(repair: "RepairResult") -> None:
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


@command(
    "verify",
    ["folder"],
    examples=("img2shards verify cc3m", "img2shards verify --quick --json cc3m", "img2shards verify --repair cc3m"),
)
def verify(folder: str, **options: Any) -> int:
    """Check every shard against its marker, and find missing ones.

    It exits 1 on damage, and reads img2dataset's folders too. The network flags are for --repair.
    """
    chosen, run = pick(VerifyOptions, options), pick(RunOptions, options)
    options.pop("json", None)
    result: Any = api.verify(folder, **options)
    if chosen.json:
        out.write(json.dumps({"ok": result.ok} | dataclasses.asdict(result)) + "\n")
    else:
        if run.world_size > 1:
            out.line(f"Only the shards of rank {run.rank} of {run.world_size} were checked.")
        (_tell_repair if chosen.repair else _tell_verdict)(result)
    return 0 if result.ok else 1
