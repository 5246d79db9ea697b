"""Decide what an old sample is worth to a new row."""

import json
from contextlib import suppress
from dataclasses import replace
from typing import Any

from img2shards.downloader.reuse.old_folder import OldFolder
from img2shards.downloader.worker.decoders import Processor
from img2shards.downloader.worker.hashes import Hasher
from img2shards.fetch import urls
from img2shards.fetch.policy.url_rules import UrlRules
from img2shards.folder.shard.salvage import as_sample
from img2shards.folder.shard.soundness import image_fault
from img2shards.formats.samples import StoredSample
from img2shards.hash_text import decode_hash
from img2shards.images.editing.boxes import parse_boxes
from img2shards.images.editing.geometry import plan_resize
from img2shards.images.padding import is_padded
from img2shards.images.pipeline import check_size
from img2shards.images.rejection import Rejection
from img2shards.options.fetch import FetchOptions
from img2shards.options.images import ImageOptions
from img2shards.options.job import HashOptions
from img2shards.records import SERVED_URL, URL, Failure, Outcome, Row

_UPRIGHT = "Horizontal (normal)"


def _is_upright(fields: dict[str, Any]) -> bool:
    with suppress(ValueError, AttributeError):
        return bool(json.loads(fields.get("exif") or "{}").get("Image Orientation", _UPRIGHT) == _UPRIGHT)
    return False


def looks_made_with(images: ImageOptions, stored: StoredSample, fields: dict[str, Any], *, assumed: bool) -> bool:
    """Whether these options give such an image, as far as the sample shows."""
    width, height, *original = (fields.get(name) for name in ("width", "height", "original_width", "original_height"))
    if not (width and height and original[0] and original[1]):
        return False
    plan = plan_resize((original[0], original[1]), images)
    # img2dataset rounds some sizes the other way.
    if abs(plan.final[0] - width) > 1 or abs(plan.final[1] - height) > 1:
        return False
    if not assumed:
        return True
    # It never turns an image, and its border and center_crop give the same size.
    if images.apply_exif_orientation and not _is_upright(fields):
        return False
    inner = plan_resize((original[0], original[1]), replace(images, resize_mode="border")).kept
    padded = is_padded(stored.image or b"", inner, images.border_rgb) if plan.scaled != plan.final else None
    return padded in (None, images.resize_mode == "border")


class Judge:
    """Safe to share between threads."""

    def __init__(
        self, old: OldFolder, images: ImageOptions, hashes: HashOptions, fetch: FetchOptions, process: Processor
    ) -> None:
        self._old, self._images, self._fetch, self._process = old, images, fetch, process
        self._hasher, self._rules = Hasher(hashes), UrlRules(fetch)

    def allows(self, url: str) -> bool:
        """Whether today's rules would let us ask for it."""
        target = urls.parse(url)
        return target is not None and not self._rules.objection(target, public_only=self._fetch.public_only)

    def outcome(self, row: Row, stored: StoredSample, crc: int | None) -> Outcome | None:
        """None if the row must be fetched. Only a filter's failure is final: the server may have better bytes."""
        image, fields = stored.image, stored.fields()
        if image is None or fields is None or str(fields.get(URL)).strip() != row.url or image_fault(stored, crc):
            return None
        served = fields.get(SERVED_URL) or row.url
        if served not in (row.url, *row.fallback_urls) or not self.allows(served):
            return None
        if self._old.is_original(image, fields):
            outcome = self._process(row, image) if len(image) <= self._fetch.max_download_size else None
        else:
            try:
                outcome = self._copy(row, stored, image, fields)
            except Rejection as rejection:
                outcome = Failure(rejection.reason, rejection.message)
        if isinstance(outcome, Failure):
            return outcome if outcome.reason == "filtered" else None
        return outcome and replace(outcome, served_url=None if served == row.url else served)

    def _copy(self, row: Row, stored: StoredSample, image: bytes, fields: dict[str, Any]) -> Outcome | None:
        old, images = self._old, self._images
        if old.obstacles or not looks_made_with(images, stored, fields, assumed=old.assumed):
            return None
        # Whether img2dataset blurred the boxes that it saved is not on record.
        blurred = None if old.assumed else fields.get(old.job.boxes_column or "")
        if parse_boxes(row.boxes) != parse_boxes(blurred):
            return None
        digest = decode_hash(str(fields.get(old.hash_name or "")))
        if self._hasher.names and digest is None:
            return None
        hashed = self._hasher.judge(dict.fromkeys(self._hasher.names, digest or b""), row.expected_hash)
        if isinstance(hashed, Failure):
            return hashed
        check_size((fields["original_width"], fields["original_height"]), images)
        return replace(as_sample(old.job, image, fields), hash=hashed[0], hash_mismatch=hashed[1])
