import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from img2shards.errors import ListError
from img2shards.lists.files.archives import BLOCK_BYTES
from tests.lists.reading import A, B, opened, read, rows_of, urls, write

PLAIN = "".join(f"{url}\tplain\n" for url in urls(12000))
CAPTIONS = [
    *[(encoding, "“café” €5 猫") for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")],
    *[("cp1252", text) for text in ("“café” €5", "à la", "naïve", "½ price", "it’s", "São João")],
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


@pytest.mark.parametrize("gap", ["", PLAIN], ids=["near", "far"])
@pytest.mark.parametrize("stray_first", [True, False])
def test_a_stray_byte_in_utf_8_harms_no_other_row(tmp_path, gap, stray_first):
    sound, stray = f"{A}\tcafé 猫\n".encode(), f"{B}\tcaf".encode() + b"\xe9\n"
    rows = read(write(tmp_path / "list.tsv", gap.encode().join([stray, sound] if stray_first else [sound, stray])))
    assert len(rows) == gap.count("\n") + 2
    assert rows[-1 if stray_first else 0] == ("café 猫", A)
    assert rows[0 if stray_first else -1] in [("caf\ufffd", B), ("café", B)]


def test_a_damaged_character_is_announced(tmp_path):
    [notice] = opened(write(tmp_path / "list.tsv", f"{A}\tcafé\n{B}\t".encode() + b"\xff\n")).notices
    assert "damaged characters" in notice


@pytest.mark.parametrize(("encoding", "caption"), [("cp1250", "zażółć gęślą jaźń"), ("cp1252", "ÉTÉ À PARIS")])
def test_an_encoding_that_is_in_doubt_must_be_named(tmp_path, encoding, caption):
    path = write(tmp_path / "list.tsv", f"{A}\t{caption}\n".encode(encoding))
    with pytest.raises(ListError, match="--encoding"):
        opened(path)
    assert read(path, encoding=encoding) == [(caption, A)]


def test_a_given_encoding_is_obeyed_to_the_letter(tmp_path):
    assert read(write(tmp_path / "a.tsv", f"{A}\tŁódź\n".encode("cp1250")), encoding="windows-1250") == [("Łódź", A)]
    assert read(write(tmp_path / "b.tsv", f"{A}\té\n"), encoding="latin-1") == [("Ã©", A)]
    for encoding in ("utf-8", "ascii", "utf-16"):
        with pytest.raises(ListError, match="--encoding"):
            opened(write(tmp_path / "c.tsv", f"{A}\t一只猫坐在窗台上\n".encode("gbk") * 3), encoding=encoding)


@pytest.mark.parametrize("kind", [pa.binary(), pa.string()])
def test_a_bad_byte_in_parquet_harms_no_other_row(tmp_path, kind):
    texts = pa.array([b"caf\xe9", "café".encode()]).view(kind)
    pq.write_table(pa.table({"link": [A, B], "text": texts}), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == [("caf\ufffd", A), ("café", B)]


@pytest.mark.parametrize("gap", ["", PLAIN], ids=["near", "far"])
@pytest.mark.parametrize("cuts", [1, 2])
@pytest.mark.parametrize("cut", ["😀".encode()[:3], "”".encode()[:2]])
def test_captions_that_were_cut_within_a_character_harm_no_other_row(tmp_path, gap, cuts, cut):
    damaged = (f"{B}\tso happy ".encode() + cut + b"\n") * cuts
    rows = read(write(tmp_path / "list.tsv", damaged + f"{gap}{A}\tcafé naïve\n".encode()))
    assert len(rows) == cuts + gap.count("\n") + 1
    assert rows[-1] == ("café naïve", A)


@pytest.mark.parametrize("damage", [b"d\xe9j\xe0 vu", b"so \xe2\x80", b"\x81\x8d\xff"])
@pytest.mark.parametrize("late", [False, True])
def test_one_damaged_row_among_thousands_does_not_stop_the_job(tmp_path, damage, late):
    parts = [PLAIN.encode(), f"{A}\t".encode() + damage + b"\n"]
    rows = read(write(tmp_path / "list.tsv", b"".join(parts if late else reversed(parts))))
    assert [url for caption, url in rows if caption != "plain"] == [A]
    assert len(rows) == 12001


def test_a_code_page_holds_for_later_blocks_that_could_not_show_it(tmp_path):
    rows = read(write(tmp_path / "list.tsv", f"{A}\tкошка сидит на окне\n{PLAIN}{B}\tя".encode("cp1251")))
    assert (rows[0], rows[-1]) == (("кошка сидит на окне", A), ("я", B))


def test_a_late_word_that_is_valid_utf_8_by_chance_keeps_the_code_page(tmp_path):
    text = f"{A}\t一只猫坐在窗台上晒太阳\n{PLAIN}{B}\t图片\n"
    assert read(write(tmp_path / "list.tsv", text.encode("gbk")))[-1] == ("图片", B)


def test_a_rare_accent_in_a_long_list_from_excel_is_kept(tmp_path):
    text = f"{A}\tun café à Paris\n{PLAIN}"
    assert read(write(tmp_path / "list.tsv", text.encode("cp1252")))[0] == ("un café à Paris", A)
