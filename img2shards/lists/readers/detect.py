"""Tell a file's format from its content, its name and the flags, and open the reader for it."""

import re

from img2shards.errors import ListError
from img2shards.lists.files.source import ByteSource
from img2shards.lists.files.text import TextFile
from img2shards.lists.readers.delimited.table import read_delimited
from img2shards.lists.readers.json.document import read_json_document
from img2shards.lists.readers.json.records import read_json_lines
from img2shards.lists.readers.json.values import DECODER
from img2shards.lists.readers.reader import ListReader, ReadRequest, is_address
from img2shards.options.lists import ListOptions

_EXTENSIONS = {name: name for name in ("txt", "csv", "tsv", "json", "jsonl", "parquet")} | {
    "tab": "tsv",
    "ndjson": "jsonl",
    "pq": "parquet",
    "parq": "parquet",
}
_FOREIGN = {
    rb"PK\x03\x04": "a zip archive or a spreadsheet. Unpack it, or save it as CSV",
    rb"\xd0\xcf\x11\xe0": "a spreadsheet. Save it as CSV",
    rb"ARROW1": "an Arrow file. Save it as parquet, or pass the table in Python",
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP": "an image. --url_list takes a file that lists the URLs of images",
    rb"(?i)\s*<(!doctype html|html)": "a web page. Download the list itself, not the page that shows it",
    rb"version https://git-lfs": "a Git LFS pointer. Fetch the list itself with git lfs pull",
}


def format_by_name(name: str) -> str | None:
    stem = re.sub(r"\.(gz|gzip|zst|zstd|bz2|xz)$", "", name.lower())
    return _EXTENSIONS.get(stem.rpartition(".")[2]) if "." in stem else None


def given_format(options: ListOptions) -> str | None:
    return options.input_format.removesuffix(".gz") if options.input_format else None


def open_reader(source: ByteSource, request: ReadRequest) -> ListReader:
    options, start = request.options, source.start()
    for signature, kind in _FOREIGN.items():
        if re.match(signature, start, re.DOTALL):
            raise ListError(f"{source.label} is {kind}.")
    given = given_format(options)
    format = given or format_by_name(source.label)
    if start.startswith((b"PAR1\x15", b"PAR1\x19")) and given not in (None, "parquet"):
        raise ListError(f"{source.label} is parquet, not {given}. Drop --input_format, or make it parquet.")
    if format == "parquet" or start.startswith((b"PAR1\x15", b"PAR1\x19")):
        # Importing it takes time that a text list need not spend.
        from img2shards.lists.readers.parquet import read_parquet

        return read_parquet(source)

    text = TextFile(source, options.compression, options.encoding, request.rules, request.notify)
    head = text.head.lstrip()
    looks_like_json = re.match(r'\{\s*"[^"]*"\s*:|\[\s*([{"\]]|null)', head) is not None
    if not head or not (format in ("json", "jsonl") or (given is None and format in (None, "txt") and looks_like_json)):
        return read_delimited(text, options, format)
    if _has_a_record_a_line(head, text.newline, format):
        return read_json_lines(text, options.url_col, request.columns)
    return read_json_document(text, options, request.columns)


def _has_a_record_a_line(head: str, newline: str, format: str | None) -> bool:
    """Each of .json and .jsonl is often given to the other, so the content decides where it can."""
    first, _, rest = head.partition(newline)
    if re.match(r"\[\s*\{", head) or first.strip() == "{":
        return False
    try:
        value = DECODER.decode(first)
    except (ValueError, RecursionError):
        return format == "jsonl" or (head.startswith("{") and rest.startswith("{"))
    if rest.strip() or not isinstance(value, dict):
        return bool(rest.strip())
    # A lone object is one record, unless it wraps the rows.
    items = [item for cell in value.values() if isinstance(cell, list) for item in cell[:10]]
    cells = [cell for item in items for cell in (item.values() if isinstance(item, dict) else [item])]
    return (format == "jsonl" or any(map(is_address, value.values()))) and not any(map(is_address, cells))
