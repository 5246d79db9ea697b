"""Options for hashes, the output folder and the run."""

from dataclasses import dataclass
from typing import Any

from img2shards.errors import OptionError
from img2shards.options.declare import Group, option
from img2shards.options.format_names import format_choice
from img2shards.options.parsers import BOOLEAN, MAPPING, PATH, SECONDS, TEXT, TEXTS, Kind, choice, integer, number
from img2shards.records import HASH_NAMES


def _column_and_hash(value: object) -> tuple[str, str]:
    parts = TEXTS.parse(value)
    if len(parts) != 2 or parts[1].lower() not in HASH_NAMES:
        raise ValueError(f'a column and one of {", ".join(HASH_NAMES)}, such as \'["md5","md5"]\'')
    return parts[0], parts[1].lower()


@dataclass(frozen=True)
class HashOptions(Group):
    title = "Hashes"

    compute_hash: str | None = option(
        "sha256", choice(*HASH_NAMES), "The hash to save of the downloaded bytes, or None.", shapes=True, nullable=True
    )
    verify_hash: tuple[str, str] | None = option(
        None,
        Kind("[COLUMN,TYPE]", _column_and_hash),
        "Check the downloaded bytes against a column of hashes, in hex or base64.",
        shapes=True,
    )
    keep_hash_mismatches: bool = option(
        False, BOOLEAN, "Keep rows that fail verify_hash, and flag them in hash_mismatch.", shapes=True
    )
    placeholder_hashes: str | None = option(
        None,
        PATH,
        "A file of md5, sha256 or sha512 hashes, one a line, of images to reject as placeholders.",
        once=True,
    )

    def check(self) -> None:
        if self.keep_hash_mismatches and not self.verify_hash:
            raise OptionError("--keep_hash_mismatches needs --verify_hash, which names the column of hashes.")


@dataclass(frozen=True)
class OutputOptions(Group):
    title = "The output"

    output_folder: str = option("images", PATH, "A path or an fsspec URL.", "A path or a URL.")
    output_format: str = option(
        "webdataset",
        format_choice(),
        "dummy writes statistics only. Other packages can add formats.",
        "The shards' format.",
        shapes=True,
    )
    number_sample_per_shard: int = option(10_000, integer(1, 10**9), "Input rows per shard.", shapes=True)
    oom_shard_count: int = option(5, integer(1, 20), "Digits in a shard's name.", shapes=True)
    incremental_mode: str = option(
        "incremental",
        choice("incremental", "overwrite", "extend"),
        "incremental resumes or adds a grown list's rows, overwrite starts again, extend adds another list.",
    )


@dataclass(frozen=True)
class StorageOptions(Group):
    title = "Object stores"

    storage_options: dict[str, Any] | None = option(
        None, MAPPING, "Passed to fsspec: an endpoint, keys and so on. Never logged or stored.", secret=True
    )
    work_dir: str | None = option(
        None, PATH, "A local folder for spools. By default the output folder, or for an object store the temp folder."
    )


@dataclass(frozen=True)
class RunOptions(Group):
    title = "The run"

    processes_count: int | None = option(
        None, integer(1), "Worker processes. One per usable core by default.", "One per core by default."
    )
    max_shard_retry: int = option(1, integer(0), "Further attempts at a shard after an unexpected error.")
    stall_timeout: float = option(30.0, SECONDS, "Replace a worker that is frozen, or on one image, for this long.")
    log_format: str = option(
        "text", choice("text", "json", "none"), "Progress on standard error: a bar or lines, JSON records, or none."
    )
    rank: int = option(0, integer(0), "Take only shards whose number modulo world_size is this.")
    world_size: int = option(1, integer(1), "How many ranks share the job.")
    distributor: str = option("multiprocessing", choice("multiprocessing", "pyspark", "ray"), "Where the work runs.")
    subjob_size: int = option(1000, integer(1), "The most shards that Spark is given at a time.")

    def check(self) -> None:
        if self.rank >= self.world_size:
            raise OptionError(
                f"--rank {self.rank} is too high for --world_size {self.world_size}: ranks count from 0 to "
                f"{self.world_size - 1}, so lower --rank or raise --world_size."
            )

    @property
    def is_local(self) -> bool:
        return self.distributor == "multiprocessing"

    def owns(self, shard: int) -> bool:
        """Whether the shard falls to this rank."""
        return shard % self.world_size == self.rank


@dataclass(frozen=True)
class DownloadOptions(Group):
    title = "The job"

    dry_run: bool = option(
        False,
        BOOLEAN,
        "Show the columns, first rows and shard count, and fetch nothing.",
        "Show how the list is read, and stop.",
    )
    reuse: str | None = option(
        None,
        PATH,
        "An earlier download, ours or img2dataset's, from which rows take their images by URL. The rest is fetched.",
        once=True,
    )
    min_success_rate: float = option(0.0, number(0, 1), "Exit 3 if a smaller share of the rows was saved.")
    metrics_file: str | None = option(
        None, PATH, "Keep Prometheus text metrics current in this local file. {rank} in its name stands for the rank."
    )
    enable_wandb: bool = option(False, BOOLEAN, "Log progress to Weights & Biases.")
    wandb_project: str = option("img2dataset", TEXT, "The Weights & Biases project.")
