"""What an output folder remembers of the lists that it was made from."""

from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa

from img2shards.lists.files.source import ListFile
from img2shards.lists.first_release import CURRENT_RULES, FIRST_RULES


@dataclass(frozen=True)
class JobHistory:
    """The facts from job.json that decide how a list is read. A new job has none."""

    schema: pa.Schema | None = None
    """The types of the saved columns, which a JSON list keeps if its values fit."""
    fingerprints: frozenset[str] = frozenset()
    """Of the files that are known to fit `schema`."""
    first_release_files: frozenset[str] = frozenset()
    """The fingerprints and locations of the files that the job reads by the first release's rules."""

    def rules_for(self, files: Sequence[ListFile]) -> int:
        """A file is known by its location too, since a list that has grown or been corrected has a new fingerprint."""
        names = {name for file in files for name in (file.fingerprint, file.location) if not name.startswith("<")}
        return CURRENT_RULES if names.isdisjoint(self.first_release_files) else FIRST_RULES
