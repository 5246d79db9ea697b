"""Write a list, and read all of it back."""

from pathlib import Path

from img2shards.lists import UrlList, open_list
from img2shards.options.lists import ListOptions

A, B, C = (f"https://example.test/{name}.jpg" for name in "abc")


def write(path: Path, content: str | bytes) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def opened(source, **settings) -> UrlList:
    names = ("hash_column", "computed_hash", "storage_options", "skip", "history", "notify", "working_folder")
    keywords = {name: settings.pop(name) for name in names if name in settings}
    return open_list(ListOptions(url_list=source, **settings), **keywords)


def rows_of(url_list: UrlList, size: int = 1000) -> list[dict]:
    chunks = [chunk for index in range(len(url_list.files)) for chunk in url_list.chunks(index, size)]
    for chunk in chunks:
        chunk.validate(full=True)
        assert chunk.schema.equals(url_list.schema, check_metadata=True)
    return [row for chunk in chunks for row in chunk.to_pylist()]


def read(source, **settings) -> list:
    """A sound row as its values, or as its URL if that is all. An unsound one as its problem."""
    rows = []
    for row in rows_of(opened(source, **settings)):
        *values, problem = row.values()
        assert (problem is None) != (row["url"] is None)
        rows.append(problem or (values[0] if len(values) == 1 else tuple(values)))
    return rows


def urls(count: int) -> list[str]:
    return [f"https://host{index % 97}.example.test/{index * 7919:x}/{index}.jpg" for index in range(count)]
