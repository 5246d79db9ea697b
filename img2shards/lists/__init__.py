"""Turn a URL list, of any format and in any place, into a stream of rows."""

from img2shards.lists.chunks import RowStream
from img2shards.lists.files.source import ListFile
from img2shards.lists.filtering import RowTest
from img2shards.lists.history import JobHistory
from img2shards.lists.url_list import UrlList, open_list

__all__ = ["JobHistory", "ListFile", "RowStream", "RowTest", "UrlList", "open_list"]
