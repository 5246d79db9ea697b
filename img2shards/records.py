"""The values that pass between stages, and the names of their columns."""

import base64
import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from img2shards.reasons import REASONS
from img2shards.redaction import redact

HASH_BY_SIZE = {16: "md5", 32: "sha256", 64: "sha512"}
HASH_NAMES = tuple(HASH_BY_SIZE.values())

URL = "url"
CAPTION = "caption"
LABEL = "label"
"""The name of a row's class, or null. Only a job with `label_col` gives this column and the next a meaning."""
CLASS_INDEX = "class_index"
"""The label's place among the job's classes, or NO_CLASS."""
NO_CLASS = -1
IS_CLASS = b"is_class"
"""In the metadata of that field, which tells it from a list's own column of the same name."""
EXPECTED_HASH = "expected_hash"
"""The list's hash for `verify_hash`, kept so that `retry` needs no list."""
SERVED_URL = "served_url"
"""Where a sample came from. Only a job with `fallback_url_col` has this column."""
FALLBACK_RANK = b"fallback"
"""In the metadata of a field of the input rows: its place in `fallback_url_col`."""
REDIRECTS = b"redirects"
"""In the metadata of a shard's parquet file. It is no field of a sample, whose bytes must not vary with the route."""
DOWNLOAD_IDS = b"download_ids"
"""There too, in a job that blurs boxes, since a stand-in picture cannot be told from its blurred copy."""
GIVEN_KEY = "input_key"
"""The column `key` of a list, under the name that it is saved by."""
PROBLEM = "_problem"
"""Why a row of the list is unusable, or null. It travels with the rows and is never saved as a column."""

OUTPUT_COLUMNS = frozenset(
    {URL, CAPTION, EXPECTED_HASH, PROBLEM, "key", "status", "error_message", "reason", "format", "exif"}
    | {"width", "height", "original_width", "original_height", "hash_mismatch"}
    | {"crc32", "sample_offset", "sample_size", "jpg", "png", "webp", "txt"}
)
"""Names that a list's column cannot keep. The computed hash's name is taken too."""


class Measures(NamedTuple):
    """The columns of `--measure` and of the step `measures`. docs/curating.md defines them."""

    phash: str
    sharpness: float
    brightness: float
    entropy: float
    colorfulness: float


MEASURES = Measures._fields

Box = Sequence[float]

_SHORT_FORM = re.compile(r"data:[^,]*,sha256:[0-9a-f]{64}")


def short_form(url: str) -> str:
    """A sample's URL as its metadata has it. A data: URL would repeat the image, so its hash stands for its data."""
    if url[:5].lower() != "data:" or is_short_form(url):
        return url
    return f"data:{url[5:80].partition(',')[0]},sha256:{hashlib.sha256(url.encode()).hexdigest()}"


def stored_url(url: str) -> str:
    """A row's URL as the metadata of its sample has it."""
    return short_form(url) if url[:5].lower() == "data:" else redact(url)


def is_short_form(url: str) -> bool:
    return _SHORT_FORM.fullmatch(url) is not None


@dataclass(frozen=True, slots=True)
class Row:
    """What it takes to fetch and process one row of a shard."""

    index: int
    url: str
    boxes: object = None
    """The cell of `bbox_col` as the list has it: a list of boxes, its JSON text, or None."""
    expected_hash: str | None = None
    fallback_urls: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Picture:
    """An image as it will be stored."""

    data: bytes
    format: str
    """What `data` really is, as an extension: jpg, png, webp, gif, avif..."""
    width: int | None
    height: int | None
    original_width: int | None
    original_height: int | None
    exif: str | None = None
    measures: Measures | None = None
    sketch: str = field(default="", compare=False)
    """That of the download. It is not stored."""


@dataclass(frozen=True, slots=True)
class Sample:
    """A row that succeeded."""

    picture: Picture
    hash: str | None = None
    hash_mismatch: bool = False
    served_url: str | None = None
    """None stands for the row's own URL."""
    redirects: tuple[str, ...] | None = ()
    """The hosts that redirects led through. None if that is not on record."""
    download_id: str | None = None
    """The `picture_id` of the reply, in a job that blurs boxes."""


@dataclass(frozen=True, slots=True)
class Failure:
    """A row that did not. The message holds nothing that varies by run, since markers count rows by message."""

    reason: str
    message: str
    unconfirmed: bool = False
    """Nothing has shown that our own network was up."""
    lasting_reason: str = ""
    """Its reason, if that is another once it has kept repeating while the host served others."""

    def __post_init__(self) -> None:
        if self.reason not in REASONS:
            raise ValueError(f"{self.reason} is not in the list of reasons")

    @property
    def lasting(self) -> "Failure":
        return Failure(self.lasting_reason, self.message) if self.lasting_reason else self

    @property
    def transient(self) -> bool:
        return REASONS[self.reason].transient

    @property
    def status(self) -> str:
        return REASONS[self.reason].status


Outcome = Sample | Failure


def decode_hash(text: str) -> bytes | None:
    """A hash in hex of either case, or in base64 of either alphabet."""
    text = text.strip()
    if len(text) % 2 == 0 and len(text) // 2 in HASH_BY_SIZE and re.fullmatch("[0-9a-fA-F]+", text):
        return bytes.fromhex(text)
    try:
        digest = base64.b64decode(text.rstrip("=") + "=" * (-len(text.rstrip("=")) % 4), b"-_")
    except ValueError:
        return None
    return digest if len(digest) in HASH_BY_SIZE else None
