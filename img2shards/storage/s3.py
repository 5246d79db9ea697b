"""What S3 adds to an object store: listings by page, conditional writes, and uploads in parts."""

from contextlib import suppress
from pathlib import Path

from img2shards.errors import Img2ShardsError
from img2shards.storage.client_errors import s3_code
from img2shards.storage.interface import Listing
from img2shards.storage.objects import ObjectStorage

PART_SIZE = 16 << 20
"""A file of twice this size or more goes up in parts."""
_PARTS_AT_ONCE = 4
_UPLOAD_SECONDS = 120
_SLOWEST_UPLOAD = 50_000  # Bytes a second.


class S3Storage(ObjectStorage):
    def publish(self, finished: Path, name: str, *, exclusive: bool = False) -> None:
        in_parts = finished.stat().st_size >= 2 * PART_SIZE
        try:
            super().publish(finished, name, exclusive=exclusive)
        finally:
            # Even after a success: a request whose reply was lost leaves an upload that the client never heard of.
            if in_parts:
                self.recover(name)

    def recover(self, name: str) -> None:
        # Parts of a killed upload are invisible but billed. Not every key may list them, and no data hangs on it.
        with suppress(OSError, Img2ShardsError):
            self._request("abort the uploads of", name, lambda: self._abort_uploads(name))

    def _list(self, folder: str) -> Listing:
        """A big folder has a thousand pages. A failure repeats only one, and only names and sizes are kept."""
        bucket, key, _ = self._filesystem.split_path(self._path(folder))
        prefix = key and f"{key}/"
        query = {"Bucket": bucket, "Prefix": prefix, "Delimiter": "/", **self._filesystem.req_kw}
        sizes: Listing = {}
        while True:
            page = self._request("list", folder, lambda: self._filesystem.call_s3("list_objects_v2", **query))
            sizes |= {each["Prefix"][len(prefix) : -1]: None for each in page.get("CommonPrefixes", ())}
            sizes |= {each["Key"][len(prefix) :]: each["Size"] for each in page.get("Contents", ())}
            if not page.get("IsTruncated"):
                sizes.pop("", None)  # A web console's stand-in for the folder itself.
                return sizes
            query["ContinuationToken"] = page["NextContinuationToken"]

    def _upload(self, finished: Path, path: str, exclusive: bool) -> None:
        # The client's own timeout covers only replies, so a store that stops reading would hold it for ever.
        timeout = _UPLOAD_SECONDS + finished.stat().st_size / _SLOWEST_UPLOAD
        mode = "create" if exclusive else "overwrite"
        try:
            self._filesystem.put_file(
                str(finished), path, chunksize=PART_SIZE, max_concurrency=_PARTS_AT_ONCE, timeout=timeout, mode=mode
            )
        except OSError as error:
            code = s3_code(error)
            if code == "PreconditionFailed":
                raise FileExistsError(path) from error
            if code == "NoSuchUpload":
                raise OSError("the multipart upload was lost") from error
            if not (code == "NotImplemented" and exclusive):
                raise
            self._upload(finished, path, exclusive=False)

    def _abort_uploads(self, name: str) -> None:
        bucket, key, _ = self._filesystem.split_path(self._path(name))
        try:
            uploads = self._filesystem.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=key).get("Uploads", ())
        except OSError as error:
            if s3_code(error) == "NotImplemented":
                return
            raise
        for upload in (each for each in uploads if each["Key"] == key):
            with suppress(FileNotFoundError):
                self._filesystem.call_s3("abort_multipart_upload", Bucket=bucket, Key=key, UploadId=upload["UploadId"])
