import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from img2shards.errors import ListError
from img2shards.lists.files.compression import BLOCK_BYTES
from tests.lists.reading import A, B, opened, read, rows_of, urls, write
from tests.running import metadata, run, serve_pictures

PLAIN = "".join(f"{url}\tplain\n" for url in urls(12000))
CAPTIONS = [
    *[(encoding, "“café” €5 猫") for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")],
    *[("cp1252", text) for text in ("“café” €5", "à la", "naïve", "½ price", "it’s", "ÉTÉ À PARIS", "São João")],
    ("gbk", "一只猫坐在窗台上晒太阳"),
    ("shift_jis", "窓辺で眠る猫の写真"),
    ("big5", "一隻貓坐在窗台上"),
    ("euc_kr", "창가에 앉은 고양이"),
    ("cp1251", "кошка сидит на окне"),
]


@pytest.mark.parametrize("lead", ["", PLAIN], ids=["at once", "after two blocks of ASCII"])
@pytest.mark.parametrize(("encoding", "caption"), CAPTIONS)
def test_the_encoding_is_detected_and_a_guess_is_announced_once(tmp_path, encoding, caption, lead):
    later = []
    url_list = opened(write(tmp_path / "list.tsv", f"{lead}{A}\t{caption}\r\n".encode(encoding)), notify=later.append)
    assert rows_of(url_list)[-1]["caption"] == caption
    assert sum("--encoding" in text for text in [*url_list.notices, *later]) == (not encoding.startswith("utf"))


@pytest.mark.parametrize("blocks", [1, 2])
@pytest.mark.parametrize("inside", [1, 2])
def test_a_first_character_that_a_block_cuts_in_two_is_still_utf_8(tmp_path, blocks, inside):
    caption = "x" * (blocks * BLOCK_BYTES - len(A) - 1 - inside) + "猫" * 40_000
    assert read(write(tmp_path / "list.tsv", f"{A}\t{caption}\n")) == [(caption, A)]


@pytest.mark.parametrize(("gap", "line"), [("", 2), (PLAIN, 12002)], ids=["near", "far"])
def test_a_stray_byte_in_utf_8_is_refused_with_its_line(tmp_path, gap, line):
    path = write(tmp_path / "list.tsv", f"{A}\tcafé\n{gap}".encode() + f"{B}\tcafé\n".encode("cp1252"))
    with pytest.raises(ListError, match=rf"Line {line} of .* is not utf-8 text.*--encoding"):
        read(path)


def test_a_given_encoding_is_obeyed_to_the_letter(tmp_path):
    assert read(write(tmp_path / "a.tsv", f"{A}\tŁódź\n".encode("cp1250")), encoding="windows-1250") == [("Łódź", A)]
    assert read(write(tmp_path / "b.tsv", f"{A}\té\n"), encoding="latin-1") == [("Ã©", A)]
    for encoding in ("utf-8", "ascii", "utf-16"):
        with pytest.raises(ListError, match="--encoding"):
            opened(write(tmp_path / "c.tsv", f"{A}\t一只猫坐在窗台上\n".encode("gbk")), encoding=encoding)


@pytest.mark.parametrize("kind", [pa.binary(), pa.string()])
def test_parquet_text_that_is_not_utf_8_is_refused_only_where_it_is_used(tmp_path, kind):
    pq.write_table(pa.table({"link": [A], "text": pa.array([b"caf\xe9"]).view(kind)}), path := tmp_path / "a.parquet")
    assert read(path) == [A]
    with pytest.raises(ListError, match=r"not UTF-8 in rows 1 to 1: b'caf\\xe9'"):
        read(path, caption_col="text")


def test_a_job_that_met_a_stray_byte_goes_on_once_the_line_is_corrected(tmp_path, server):
    served = serve_pictures(server, 4)
    text = "".join(f"{url}\tcafé {'long ' * 50_000}\n" for url in served)
    path = write(tmp_path / "list.tsv", text.encode() + f"{served[0]}\tcafé\n".encode("cp1252"))
    flags = {"output_folder": tmp_path / "out", "number_sample_per_shard": 1, "processes_count": 1}
    assert "Line 5 of" in run(path, **flags, expect=2).text
    run(write(path, f"{text}{served[0]}\tcafé\n"), **flags)
    assert [(row["caption"][:4], row["status"]) for row in metadata(tmp_path / "out")] == [("café", "success")] * 5
