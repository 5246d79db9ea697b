"""img2shards query"""

from typing import Any

from img2shards import api
from img2shards.cli.flags import command
from img2shards.display.terminal import counted, err, out, printable

_SHOWN_ROWS = 100
_WIDEST = 120


def _text(cell: object) -> str:
    text = "NULL" if cell is None else printable(str(cell)).replace("\n", "\\n")
    return text if len(text) <= _WIDEST else f"{text[: _WIDEST - 3]}..."


@command(
    "query",
    ["folder", "sql"],
    examples=(
        'img2shards query cc3m "SELECT count(*), median(original_width) FROM samples"',
        'img2shards query cc3m "DESCRIBE samples"',
        'img2shards query cc3m "SELECT key, url FROM samples WHERE sharpness < 10" --output blurred.csv',
    ),
)
def query(folder: str, sql: str, **options: Any) -> int:
    """Run SQL on a folder's metadata, and print a table or write CSV or parquet.

    The table `samples` has a row for each sample. The dialect is DuckDB's.
    """
    from img2shards.dataset.query.run import cells_of

    result = api.query(folder, sql, **({} if options.get("output") else {"max_rows": _SHOWN_ROWS}) | options)
    for note in result.notes:
        err.line(note)
    if options.get("output"):
        err.line(f"Wrote {counted(result.rows, 'row')}.")
        return 0
    columns = []
    for name, cells in zip(result.table.column_names, map(cells_of, result.table.columns), strict=True):
        texts = list(map(_text, [name, *cells]))
        align = str.ljust if any(isinstance(cell, str) for cell in cells) else str.rjust
        width = max(map(len, texts))
        columns.append([align(text, width) for text in texts])
    for row in zip(*columns, strict=True):
        out.line("  ".join(row).rstrip())
    if result.rows > len(result.table):
        err.line(f"These are {len(result.table):,} of {result.rows:,} rows. For more, give --max_rows or --output.")
    return 0
