"""Hash a body, and check it against the list's hash and the known placeholders."""

import hashlib

from img2shards.errors import OptionError
from img2shards.options.job import HashOptions
from img2shards.options.side_files import read_values
from img2shards.records import HASH_BY_SIZE, HASH_NAMES, Failure, decode_hash


def _read_placeholders(path: str) -> frozenset[bytes]:
    digests = set()
    for number, value in read_values("placeholder_hashes", path, ("hash", "hashes", *HASH_NAMES)):
        # The first word only, so that the output of sha256sum works.
        digest = decode_hash(value.partition(" ")[0].partition("\t")[0].strip('",;'))
        if digest is None:
            raise OptionError(f"Line {number} of {path} is not an md5, sha256 or sha512 hash. Give one a line.")
        digests.add(digest)
    return frozenset(digests)


class Hasher:
    def __init__(self, options: HashOptions) -> None:
        self._options = options
        self._placeholders = (
            _read_placeholders(options.placeholder_hashes) if options.placeholder_hashes else set[bytes]()
        )
        self._verified = options.verify_hash[1] if options.verify_hash else None
        names = {options.compute_hash, self._verified, *(HASH_BY_SIZE[len(each)] for each in self._placeholders)}
        self.names = [name for name in HASH_NAMES if name in names]

    def may_reject(self, expected: str | None) -> bool:
        return bool(self._placeholders or (self._verified and expected and not self._options.keep_hash_mismatches))

    def check(self, body: bytes, expected: str | None) -> tuple[str | None, bool] | Failure:
        """The hash to save and whether to flag a mismatch. A row without an expected hash has none to fail."""
        digests = {name: hashlib.new(name, body, usedforsecurity=False).digest() for name in self.names}
        return self.judge(digests, expected)

    def judge(self, digests: dict[str, bytes], expected: str | None) -> tuple[str | None, bool] | Failure:
        """The same, from a digest for each of `names`."""
        if not self._placeholders.isdisjoint(digests.values()):
            return Failure("placeholder", "the image's hash is in --placeholder_hashes")
        mismatch = bool(self._verified and expected and decode_hash(expected) != digests[self._verified])
        if mismatch and not self._options.keep_hash_mismatches:
            return Failure("hash_mismatch", "hash mismatch")
        saved = self._options.compute_hash
        return saved and digests[saved].hex(), mismatch
