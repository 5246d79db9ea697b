"""What a run tells its caller: while it goes, and at its end."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Progress:
    rows: int
    total_rows: int | None
    saved: int
    shards: int
    fetched_rows: int
    """This and the next two count this run alone."""
    fetched_images: int
    fetched_bytes: int
    seconds: float
    reasons: dict[str, int]
    """Failures in the committed shards."""
    images_per_second: float
    """This and the next are over the last half minute."""
    megabytes_per_second: float
    success_rate: float
    seconds_left: float | None
    limited_by: str | None
    remedy: str | None
    bottleneck: str | None
    """The kind of limit, as `Bottleneck` has it."""
    stored_bytes: int
    fetched_reasons: dict[str, int]
    """Failures in this run, those of open shards too."""
    cpu_seconds: float
    """What the workers have used since they started up."""
    reused: int


@dataclass(frozen=True, kw_only=True)
class Summary:
    """The state of the list's shards (of this rank's, with ranks), whichever run committed them."""

    output_folder: str
    shards: int = 0
    rows: int = 0
    saved: int = 0
    reasons: dict[str, int] = field(default_factory=dict)
    """Failed rows by reason, the commonest first."""
    bytes: int = 0
    """The size of the shards."""
    fetched_rows: int = 0
    """Rows that got their outcome in this run."""
    fetched_images: int = 0
    shards_written: int = 0
    recovered: int = 0
    """Rows that had failed in an earlier run and now are samples."""
    reused: int = 0
    """Images that this run took from the folder that `reuse` names."""
    not_reused: int = 0
    """Rows whose image is there too, but is now blocked or filtered, damaged, or not right under these settings."""
    repeats: tuple[str, ...] = ()
    """A sentence on each picture that a host gave for many URLs, though nothing showed it to be a stand-in."""
    seconds: float = 0.0
    complete: bool = False
    """Every shard of the folder is committed, those of other ranks too."""
    limited_by: str | None = None
    """What held the speed back for most of the run, such as "the CPU" or "the host example.com"."""
    remedy: str | None = None
    exit_code: int = 0
    """The command's: 3 if no image, or fewer than `min_success_rate`, was saved."""

    @property
    def failed(self) -> int:
        return self.rows - self.saved

    @property
    def success_rate(self) -> float:
        return self.saved / self.rows if self.rows else 0.0


_REMEDIES = {
    "cpu": ("the CPU", "Add cores or machines, or do less to each image, as with --skip_reencode True."),
    "link": ("the link", "More requests bring no more bytes. Use a faster link, or more machines."),
    "host": (
        "the host {host}",
        "It gets as much as it takes. Shuffle the list, so that other hosts' rows run beside it.",
    ),
    "dns": ("DNS", "Name faster resolvers with --dns_servers."),
    "router": ("dropped connections", "A router, firewall or resolver drops them past some count. Raise its limit."),
    "disk": ("the disk", "Put --output_folder or --work_dir on a faster or emptier one."),
    "memory": ("memory", "Raise --max_memory, or lower --processes_count."),
    "files": ("the limit on open files", "Raise `ulimit -n`."),
    "connections": ("the most connections for one process", "Raise --processes_count."),
    "slow_replies": ("the last, slow replies", "Lower --timeout or --retries to give them up sooner."),
    "outage": ("a network that does not answer", "Check the connection, DNS and proxy settings."),
    "thread_count": ("--thread_count", "Leave it out, and the number is found by itself."),
    "max_per_host": ("--max_per_host", "Raise it, if the hosts allow that."),
    "max_requests_per_second": ("--max_requests_per_second", "Raise it, if the hosts allow that."),
    "max_bandwidth": ("--max_bandwidth", "Raise it, if the link has more to spare."),
}


@dataclass(frozen=True)
class Bottleneck:
    kind: str
    host: str = ""

    @property
    def name(self) -> str:
        return _REMEDIES[self.kind][0].format(host=self.host)

    @property
    def remedy(self) -> str:
        return _REMEDIES[self.kind][1]
