"""Turn a URL list, of any format and in any place, into a stream of rows."""

from img2shards.lists.choosing import JobHistory
from img2shards.lists.chunks import RowStream
from img2shards.lists.files.source import ListFile
from img2shards.lists.readers.arrays import is_binary, is_string, plain_type
from img2shards.lists.readers.reader import BATCH_ROWS, fold
from img2shards.lists.url_list import UrlList, open_list

__all__ = [
    "BATCH_ROWS",
    "JobHistory",
    "ListFile",
    "RowStream",
    "UrlList",
    "fold",
    "is_binary",
    "is_string",
    "open_list",
    "plain_type",
]
