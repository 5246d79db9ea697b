import hashlib
import json

import pyarrow as pa
import pytest

from img2shards import UsageError
from img2shards.folder.shard import open_shard, rows
from img2shards.folder.shard.rows import digest_rows, has_digest
from img2shards.formats.plain import plain_values
from img2shards.records import PROBLEM
from tests.inline import Inline
from tests.running import markers, picture

COUNT = 600
TEXT = pa.table({"url": [f"http://é/{n}" for n in range(COUNT)], 'a "b"': [None, 0.1, float("nan")] * (COUNT // 3)})
VECTORS = [[[0.5, None], [], None, [1.5]][n % 4] for n in range(COUNT)]


def first_releases_digest(table):
    text = "".join(json.dumps([name, plain_values(table[name])]) for name in table.column_names if name != PROBLEM)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


@pytest.mark.parametrize("count", [0, 1, 256, COUNT])
def test_rows_without_vectors_keep_the_first_releases_digest(count):
    assert digest_rows(TEXT.slice(0, count)) == first_releases_digest(TEXT.slice(0, count))


def test_both_kinds_of_digest_verify_and_notice_a_change():
    table, other = (TEXT.append_column("vector", pa.array(each)) for each in (VECTORS, [*VECTORS[:-1], [2.5]]))
    digests = {digest_rows(table), first_releases_digest(table)}
    assert [(has_digest(table, digest), has_digest(other, digest)) for digest in digests] == [(True, False)] * 2


def test_a_vectors_digest_depends_on_its_values_and_not_on_their_layout():
    def digest(*chunks):
        return digest_rows(pa.table({"vector": pa.chunked_array(chunks)}))

    whole = pa.array(VECTORS)
    assert digest(whole) == digest(whole[:7], whole[7:]) == digest(pa.array([[9.0], *VECTORS])[1:])
    hidden = pa.FixedSizeListArray.from_arrays(pa.array([1, 2, 3, 4]), 2, mask=pa.array([False, True]))
    assert digest(hidden) == digest(pa.array([[1, 2], None], hidden.type))
    shapes = ([[[1], [2]]], [[[1, 2]]], [[[1]], [[2]]], [[[1, 2], None]], [[[1, 2], []]], [[[1, 2, None]]])
    assert len({digest(pa.array(shape)) for shape in shapes}) == len(shapes)


def test_a_vector_never_becomes_python_values(monkeypatch):
    monkeypatch.setattr(rows, "plain_values", pytest.fail)
    assert digest_rows(pa.table({"vector": VECTORS})).startswith("2:")


def test_a_folder_with_the_first_releases_digests_resumes_and_refuses_another_list(tmp_path, monkeypatch):
    urls = [f"http://127.0.0.1:1/{number}.jpg" for number in range(4)]
    flags = {"output_folder": tmp_path, "save_additional_columns": ["vector"], "number_sample_per_shard": 2}
    flags["url_list"] = pa.table({"url": urls, "vector": VECTORS[:4]})
    with monkeypatch.context() as patch:
        patch.setattr(open_shard, "digest_rows", first_releases_digest)
        Inline(dict.fromkeys(urls, picture(0))).download(**flags)
    digests = [marker["rows_digest"] for marker in markers(tmp_path)]
    assert [len(digest) for digest in digests] == [32, 32]
    (tmp_path / "00001.tar").unlink()
    engine = Inline(dict.fromkeys(urls, picture(0)))
    assert engine.download(**flags).saved == 4
    assert (sorted(engine.asked), [marker["rows_digest"] for marker in markers(tmp_path)]) == (urls[2:], digests)
    with pytest.raises(UsageError, match="another list"):
        engine.download(**flags | {"url_list": pa.table({"url": urls, "vector": VECTORS[1:5]})})
