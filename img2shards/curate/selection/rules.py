"""Apply the rules in their order, at a byte for each sample. Whatever needs more room is left to DuckDB."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from img2shards.curate.junk import JUNK_RULES
from img2shards.curate.selection import repeats
from img2shards.curate.selection.join import Join
from img2shards.curate.selection.listed import Listed, Matches
from img2shards.curate.selection.samples import NUMBER, Mask, SampleTable, spelled
from img2shards.curate.selection.split import split
from img2shards.dataset.query.condition import Condition
from img2shards.dataset.read.manifest import open_manifest
from img2shards.errors import UsageError
from img2shards.options.job import StorageOptions
from img2shards.options.reshard import ReshardOptions
from img2shards.records import MEASURES

Rule = Callable[[Mask], Mask]
"""From the samples that are left to those that it removes. It may name samples that are gone already."""

_MEASURED = ("drop_junk", "drop_similar_to", "drop_near_duplicates")


@dataclass
class Selection:
    sides: dict[str | None, Mask] = field(default_factory=dict)
    """The chosen samples of each side of the split, or under None all of them."""
    renumbered: bool = False
    """The samples get new keys, since theirs may clash."""
    left_out: dict[str, int] = field(default_factory=dict)
    """Samples, by the first rule that excluded them."""
    junk: dict[str, int] = field(default_factory=dict)
    matches: dict[str, Matches] = field(default_factory=dict)
    joined: int = 0
    outcomes: dict[str, str] = field(default_factory=dict)
    """A digest of what each rule did. A later run on the same folder must come to the same."""
    notices: list[str] = field(default_factory=list)


def _digest(mask: Mask) -> str:
    return hashlib.sha256(np.packbits(mask)).hexdigest()[:32]


def _holding(table: SampleTable, conditions: Mapping[str, Condition], chosen: Mask) -> dict[str, Mask]:
    """For each condition, the chosen samples that meet it."""
    masks = {name: np.zeros_like(chosen) for name in conditions}
    for _, rows in table.scan([name for each in conditions.values() for name in each.columns], chosen):
        for name, condition in conditions.items():
            masks[name][np.asarray(rows[NUMBER])] = np.asarray(condition.mask(table.database, rows))
    return masks


def _rules(table: SampleTable, options: ReshardOptions, storage: StorageOptions, found: Selection) -> dict[str, Rule]:
    """Each is checked as it is made, so that a mistake shows before any pass over the samples."""

    def listed(flag: str, file: Listed, chosen: Mask) -> Mask:
        named, found.matches[flag] = file.find()
        return named if flag == "drop" else ~named

    def junk(conditions: Mapping[str, Condition], chosen: Mask) -> Mask:
        removed = np.zeros_like(chosen)
        for name, mask in _holding(table, conditions, chosen).items():
            found.junk[name] = int(np.count_nonzero(mask & ~removed))
            removed |= mask
        return removed

    def condition(text: str, flag: str) -> Condition:
        return Condition(table.database, text, table.schema, flag)

    for flag in (flag for flag in _MEASURED if getattr(options, flag)):
        needed = MEASURES if flag == "drop_junk" else [repeats.PHASH]
        for manifest, schema in zip(table.sources.manifests, table.sources.schemas, strict=True):
            if not set(needed) <= set(schema.names if len(table.sources.schemas) > 1 else table.schema.names):
                raise repeats.unmeasured(flag, manifest.folder.name)
    where = {"where": condition(options.where, "--where")} if options.where else {}
    rules: dict[str, Rule] = {
        flag: partial(listed, flag, Listed(table, flag, options, storage.storage_options))
        for flag in ("keep", "drop")
        if getattr(options, flag)
    }
    if where:
        rules["where"] = lambda chosen: ~_holding(table, where, chosen)["where"]
    if options.drop_junk:
        rules["drop_junk"] = partial(junk, {name: condition(text, "--drop_junk") for name, text in JUNK_RULES.items()})
    if options.drop_similar_to:
        others = repeats.reference_hashes(open_manifest(options.drop_similar_to, storage, remedy="finish it first"))
        rules["drop_similar_to"] = partial(repeats.similar_to, table, others=others, distance=options.distance)
    if options.drop_duplicates:
        rules["drop_duplicates"] = partial(repeats.exact_duplicates, table)
    if options.drop_near_duplicates:
        rules["drop_near_duplicates"] = partial(repeats.near_duplicates, table, distance=options.distance)
    return rules


def _require_measures(table: SampleTable, flag: str, chosen: Mask) -> None:
    """A rule cannot judge a sample that has none, and would pass it in silence."""
    for shard, rows in table.scan([repeats.PHASH], chosen):
        if rows[repeats.PHASH].null_count:
            key = rows.filter(rows[repeats.PHASH].is_null())["key"][0]
            error = repeats.unmeasured(flag, table.sources.locate(shard)[0].folder.name, f"lacks the measures of {key}")
            raise UsageError(f'{error}, or leave such samples out with --where "phash IS NOT NULL".')


def select(table: SampleTable, options: ReshardOptions, storage: StorageOptions) -> Selection:
    """It also gives the table the columns of --join, --caption_col and --label_col."""
    found, sources = Selection(), table.sources
    join = Join(table, options, storage.storage_options) if options.join else None
    saved_as = join.saved_as if join else {}
    for role, name in (("caption", options.caption_col), ("label", options.label_col)):
        if name:
            joined = spelled(name, list(saved_as))
            table.use_as(role, saved_as[joined] if joined else table.column(name, f"{role}_col"))
    rules = _rules(table, options, storage, found)
    if join:
        found.matches["join"], found.joined, found.outcomes["join"] = join.match()
        found.notices += [
            f'The joined column "{old}" is saved as "{new}".' for old, new in saved_as.items() if old != new
        ]

    chosen, first_measured = np.ones(sources.total, bool), next((flag for flag in rules if flag in _MEASURED), None)
    for flag, rule in rules.items():
        if flag == first_measured:
            _require_measures(table, flag, chosen)
        removed = rule(chosen) & chosen
        chosen &= ~removed
        found.left_out[flag], found.outcomes[flag] = int(np.count_nonzero(removed)), _digest(chosen)
        if not chosen.any():
            counts = ", ".join(f"--{flag} removes {count:,}" for flag, count in found.left_out.items())
            raise UsageError(f"{sources.name} has {sources.total:,} samples, and none is left: {counts}.")

    found.renumbered = len(sources.manifests) > 1 or repeats.has_repeated_keys(table, chosen)
    if found.renumbered:
        why = "Keys of different folders may clash" if len(sources.manifests) > 1 else f"{sources.name} repeats keys"
        found.notices.append(f"{why}, so the samples get new ones. The old ones are in the column source_key.")
    found.sides = {None: chosen}
    if options.split:
        sides, unhashed = split(table, options.shares, options.seed, options.distance)
        found.sides = {name: side & chosen for name, side in sides.items()}
        found.outcomes["split"] = " ".join(map(_digest, found.sides.values()))
        if unhashed:
            found.notices.append(
                f"{unhashed:,} samples have no phash, so --split keeps only their exact copies on one side. For "
                "near-duplicates too, first run img2shards annotate with --step measures."
            )
    return found
