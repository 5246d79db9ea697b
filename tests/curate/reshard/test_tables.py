"""--where, and the tables that --keep, --drop and --join take."""

import hashlib

import numpy as np
import pandas as pd
import pytest

from img2shards import UsageError
from tests.curate.scenes import captions, download, rows
from tests.dataset.building import build, reshard
from tests.running import picture, run

NAMES = [f"row {number}" for number in range(8)]
UIDS = [hashlib.md5(name.encode()).hexdigest() for name in NAMES]
LISTED_HASHES = [hashlib.sha256(name.encode()).hexdigest() for name in NAMES]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    columns = {"uid": UIDS, "sha256": LISTED_HASHES, "similarity": [0.1, 0.2, 0.35, None, 0.4, float("nan"), 0.5, 0.3]}
    images = {name: picture(name) for name in NAMES}
    download(folder := tmp_path_factory.mktemp("tables") / "source", images, columns)
    return folder


def datacomp(path, uids):
    with path.open("wb") as file:
        np.save(file, np.array([(int(uid[:16], 16), int(uid[16:], 16)) for uid in uids], "u8,u8"))


TABLES = {
    "npy": datacomp,
    "parquet": lambda path, uids: pd.DataFrame({"uid": uids, "note": "x"}).to_parquet(path),
    "csv": lambda path, uids: pd.DataFrame({"note": "a, b", "uid": uids}).to_csv(path, index=False),
    "excel's csv": lambda path, uids: pd.DataFrame({"UID": [uid.upper() for uid in uids], "note": "é"}).to_csv(
        path, index=False, sep=";", encoding="utf-8-sig", lineterminator="\r\n"
    ),
    "one a line": lambda path, uids: path.write_text("\n".join(uids)),
}


def test_where_keeps_neither_null_nor_nan(source, tmp_path):
    assert reshard(source, tmp_path, where="similarity > 0.3 AND width >= 256").left_out == {"where": 5}
    assert captions(tmp_path) == ["row 2", "row 4", "row 6"]


@pytest.mark.parametrize(
    "where",
    [
        "rank() OVER (ORDER BY similarity DESC) <= 3",
        "similarity > (SELECT median(similarity) FROM samples) -- the better half",
        "key IN (SELECT key FROM samples ORDER BY similarity DESC LIMIT 3)",
    ],
)
def test_where_sees_all_shards_at_once(source, tmp_path, where):
    reshard(source, tmp_path, where=where)
    assert captions(tmp_path) == ["row 2", "row 4", "row 6"]


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("width", "not one condition"),
        ("max(width) > 1", "cannot run"),
        ("width > (FROM '/etc/hostname')", "cannot run"),
    ],
)
def test_what_is_no_condition_on_a_sample_is_refused(source, tmp_path, where, message):
    with pytest.raises(UsageError, match=message):
        reshard(source, tmp_path, where=where)


def test_a_condition_that_chooses_anew_each_time_is_refused(tmp_path):
    build(tmp_path / "old", [60])
    with pytest.raises(UsageError, match="other samples each time"):
        reshard(tmp_path / "old", tmp_path / "new", where="random() < 0.5")


def test_a_wrong_column_is_refused_with_the_right_ones(source, tmp_path):
    text = run("reshard", source, tmp_path / "new", where="simlarity > 0.3", expect=2).text
    assert "simlarity" in text
    assert "similarity, " in text.partition("The columns are")[2]
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("write", TABLES.values(), ids=TABLES)
def test_a_table_of_uids_names_samples_and_its_matches_are_counted(source, tmp_path, write):
    write(tmp_path / "subset", [UIDS[6], UIDS[1], "0" * 32])
    result = reshard(source, tmp_path / "kept", keep=tmp_path / "subset")
    assert (result.matched, result.unmatched) == ({"keep": 2}, {"keep": 1})
    assert captions(tmp_path / "kept") == ["row 1", "row 6"]
    assert reshard(source, tmp_path / "rest", drop=tmp_path / "subset").samples == 6


def test_a_table_is_matched_on_any_column_and_its_text_is_never_sql(source, tmp_path):
    pd.DataFrame({"text": ["row 3", "' OR 1=1; DROP TABLE matches --"]}).to_csv(tmp_path / "drop.csv", index=False)
    reshard(source, tmp_path / "new", drop=tmp_path / "drop.csv", on="text=caption")
    assert captions(tmp_path / "new") == [name for name in NAMES if name != "row 3"]


def test_a_takedown_by_the_lists_own_sha256_column_matches(source, tmp_path):
    (tmp_path / "takedown.txt").write_text(LISTED_HASHES[5])
    assert reshard(source, tmp_path / "new", drop=tmp_path / "takedown.txt").matched == {"drop": 1}
    assert "row 5" not in captions(tmp_path / "new")


@pytest.mark.parametrize("flag", ["keep", "drop", "join"])
def test_a_file_that_matches_nothing_is_an_error(source, tmp_path, flag):
    TABLES["parquet"](tmp_path / "other", ["f" * 32])
    with pytest.raises(UsageError, match=f"Nothing in the --{flag} file matches"):
        reshard(source, tmp_path / "new", **{flag: tmp_path / "other"})
    assert not (tmp_path / "new").exists()


def test_a_key_of_another_width_does_not_match(source, tmp_path):
    (tmp_path / "drop.txt").write_text("00" + rows(source)[1]["key"])
    with pytest.raises(UsageError, match="Nothing in the --drop file matches"):
        reshard(source, tmp_path / "new", drop=tmp_path / "drop.txt")


@pytest.mark.parametrize("format", ["parquet", "csv"])
def test_a_join_adds_columns_that_can_filter_and_become_the_caption(source, tmp_path, format):
    scores = pd.DataFrame({"uid": [*UIDS[4::-1], "f" * 32], "score": [4.5, 3.5, 2.5, 1.5, 0.5, 9], "text": [*"edcbaz"]})
    getattr(scores, f"to_{format}")(tmp_path / "scores", index=False)
    flags = {"join": tmp_path / "scores", "on": "uid", "caption_col": "text", "where": "coalesce(score, 9) > 2"}
    done = run("reshard", source, tmp_path / "new", processes_count=1, **flags)
    assert "Matched 5 of 6 rows of the --join file, and 5 samples got its columns." in done.stdout
    assert captions(tmp_path / "new") == ["c", "d", "e", *NAMES[5:]]
    assert [row["score"] for row in rows(tmp_path / "new")] == [2.5, 3.5, 4.5, *[None] * 3]


def test_a_join_with_two_values_for_one_sample_is_refused(source, tmp_path):
    pd.DataFrame({"uid": [UIDS[0]] * 2, "score": [1, 2]}).to_parquet(tmp_path / "scores")
    with pytest.raises(UsageError, match=f"several rows for '{UIDS[0]}'"):
        reshard(source, tmp_path / "new", join=tmp_path / "scores")
