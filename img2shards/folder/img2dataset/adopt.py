"""Check a finished shard of img2dataset's, and record it in a marker of our own beside its untouched files."""

import time
from dataclasses import replace

from img2shards.folder.folder import Folder
from img2shards.folder.job.record import Job
from img2shards.folder.names import ADOPTED, MARKER_SUFFIX
from img2shards.folder.shard.commit import measure
from img2shards.folder.shard.marker import Marker, encode_marker, read_marker
from img2shards.folder.shard.salvage import RecordedOutcomes
from img2shards.folder.shard.soundness import Depth, count_faults


def adopt(
    folder: Folder, job: Job, stem: str, theirs: Marker, ours: Marker, recorded: RecordedOutcomes
) -> Marker | None:
    """`ours` counts the rows of its parquet file. None if the shard does not hold what their marker says."""
    start_time = time.time()
    if job.format.suffix is None:
        ours = replace(theirs, digest=ours.digest, list_stamp=ours.list_stamp)
    elif len(recorded.samples) != ours.successes or count_faults(folder, job.format, stem, theirs, Depth.BYTES):
        return None
    files = {name: measure(folder, name) for name in job.format.file_names(stem)}
    document = encode_marker(replace(ours, files=files), recorded.failures.values(), start_time, time.time())
    folder.write(f"{ADOPTED}/{stem}{MARKER_SUFFIX}", document, owner=stem)
    return read_marker(folder, stem)
