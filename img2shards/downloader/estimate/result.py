"""What an estimate tells its caller."""

from dataclasses import dataclass


@dataclass(frozen=True)
class HostEstimate:
    host: str
    share: float
    """Of the list's rows."""
    sampled: int
    saved: int | None
    """Of the sampled rows. None in the dummy format, which keeps no rows."""


@dataclass(frozen=True)
class Estimate:
    """What a download of the whole list would bring, as far as a sample shows."""

    rows: int
    """Of the whole list, counted."""
    sampled: int
    success_rate: float
    success_interval: tuple[float, float]
    """It holds the whole list's rate at 95% confidence."""
    images: int
    reasons: dict[str, int]
    """Expected failures by reason, the commonest first."""
    download_bytes: int
    disk_bytes: int
    seconds: float
    """On this machine alone, at the pace of the sample."""
    seconds_interval: tuple[float, float]
    """It should hold the true time, if the link and the hosts go on as they did for the sample."""
    least_seconds: float
    """If only the CPU and the caps among the options limited it."""
    limited_by: str | None
    """What held the sample back, if it ran long enough to tell."""
    hosts: list[HostEstimate]
    """Those with the most rows."""
    exit_code: int
    """The command's: 3 if the sample saved no image, or fewer than `min_success_rate`."""
