"""Write a list and three folders as img2dataset 1.47 would, with the counts of the real ones in ../shared."""

import hashlib
import io
import json
import tarfile
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq

from tests.running import picture

FAILURES = {
    3: ("failed_to_download", "HTTP Error 404: Not Found"),
    11: ("failed_to_download", "HTTP Error 503: Service Unavailable"),
    14: ("failed_to_resize", "Image decoding error"),
    22: ("failed_to_download", "Use of image disallowed by X-Robots-Tag directive"),
    27: ("failed_to_download", "HTTP Error 403: Forbidden"),
}
SIZES = {"width": 256, "height": 256, "original_width": 500, "original_height": 308}
SCHEMA = pa.schema(
    dict.fromkeys(("synset", "caption", "url", "key", "status", "error_message"), pa.string())
    | dict.fromkeys(SIZES, pa.int32())
    | dict.fromkeys(("exif", "sha256"), pa.string())
)


def _row(number):
    """The row's metadata and its image."""
    url = f"http://127.0.0.1:1/{'s' if number in FAILURES else 'n'}/{number}.jpg"
    status, message = FAILURES.get(number, ("success", None))
    row = dict.fromkeys(SCHEMA.names) | {"synset": f"n0{number}", "caption": f"a photo of bird{number}", "url": url}
    row |= {"key": f"{number:06d}", "status": status, "error_message": message}
    if message:
        return row, None
    image = picture(number, (256, 256))
    return row | SIZES | {"exif": "{}", "sha256": hashlib.sha256(image).hexdigest()}, image


def _write_shard(folder, stem, rows):
    table = pa.Table.from_pylist([row for row, _ in rows], SCHEMA)
    files = {
        f"{row['key']}.{extension}": data
        for row, image in rows
        if image
        for extension, data in {"jpg": image, "json": json.dumps(row).encode(), "txt": row["caption"].encode()}.items()
    }
    if folder.name == "parquet":
        table = table.append_column("jpg", pa.array([image for _, image in rows], pa.binary()))
    elif folder.name == "files":
        (folder / stem).mkdir()
        for name, data in files.items():
            (folder / stem / name).write_bytes(data)
    else:
        with tarfile.open(folder / f"{stem}.tar", "w") as archive:
            for name, data in files.items():
                member = tarfile.TarInfo(name)
                member.size, member.mtime = len(data), 1.5  # A float time gives each member a PAX header.
                archive.addfile(member, io.BytesIO(data))
    pq.write_table(table, folder / f"{stem}.parquet")
    statuses = Counter(row["error_message"] or "success" for row, _ in rows)
    stats = {"count": len(rows), "successes": statuses["success"], "status_dict": statuses}
    (folder / f"{stem}_stats.json").write_text(json.dumps(stats))


def write_output(root):
    rows = [_row(number) for number in range(30)]
    lines = "".join(f"{row['url']},{row['caption']},{row['synset']}\n" for row, _ in rows)
    (root / "list.csv").write_text("url,caption,synset\n" + lines)
    for name in ("webdataset", "parquet", "files"):
        (root / name).mkdir()
        for shard in range(3):
            # It writes rows as their downloads end, in any order.
            _write_shard(root / name, f"{shard:05d}", rows[10 * shard : 10 * shard + 10][::-1])
    return root
