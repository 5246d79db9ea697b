import base64
import gzip
import hashlib

import pytest

from img2shards import UsageError, open_dataset
from tests.dataset.building import build, build_foreign, keys, reshard
from tests.running import picture, run


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    path = tmp_path_factory.mktemp("source")
    return path, build(path, [4, 4])


def spreadsheet(lines):
    return "key,,\r\n" + "".join(f"{line.lstrip('0') if len(line) == 8 else line},,\r\n" for line in lines)


SAVINGS = {
    "clean": lambda lines: "\n".join(lines).encode() + b"\n",
    "bom and crlf": lambda lines: "\r\n".join(lines).encode("utf-8-sig"),
    "cr": lambda lines: "\r".join(lines).encode(),
    "utf-16": lambda lines: "\r\n".join(lines).encode("utf-16"),
    "utf-16 without a mark": lambda lines: "\r\n".join(lines).encode("utf-16-be"),
    "blanks and comments": lambda lines: ("\n# asked for in May\n\n  " + " \t\n\n".join(lines[::-1] * 2)).encode(),
    "upper-case hex": lambda lines: "\n".join([*lines[:2], lines[2].upper()]).encode(),
    "sha256sum": lambda lines: "\n".join([*lines[:2], f"{lines[2]}  photo.jpg"]).encode(),
    "quoted": lambda lines: "".join(f'"{line}"\n' for line in ["url", *lines]).encode(),
    "spreadsheet": lambda lines: spreadsheet(lines).encode(),
    "a key through pandas": lambda lines: "\n".join([f"{int(lines[0])}.0", *lines[1:]]).encode(),
    "a comment on each line": lambda lines: "".join(f"{line} # as in mail.txt\n" for line in lines).encode(),
    "gzip": lambda lines: gzip.compress("\n".join(lines).encode()),
}


@pytest.mark.parametrize("save", SAVINGS.values(), ids=SAVINGS)
def test_a_file_names_the_same_samples_however_it_was_saved(tmp_path, source, save):
    folder, samples = source
    lines = [samples[1]["key"], samples[4]["url"], samples[7]["sha256"]]
    (tmp_path / "named").write_bytes(save(lines))
    result = reshard(folder, tmp_path / "kept", keep=tmp_path / "named")
    assert keys(open_dataset(tmp_path / "kept")) == keys(samples[1::3])
    assert (result.left_out, result.unmatched) == ({"keep": 5}, {"keep": 0})
    (tmp_path / "clean").write_bytes(SAVINGS["clean"](lines))
    assert reshard(folder, tmp_path / "kept", keep=tmp_path / "clean").written == 0


def test_drop_beats_keep_and_lines_that_match_nothing_are_counted(tmp_path, source):
    folder, samples = source
    (tmp_path / "keep.txt").write_text("\n".join(keys(samples[:5])))
    gone = f"{samples[0]['url']}\n{samples[7]['key']}\nhttp://elsewhere.test/a,b.jpg\n"
    flags = {"keep": tmp_path / "keep.txt", "drop": "-", "processes_count": 1}
    done = run("reshard", folder, tmp_path / "new", stdin=gone, **flags)
    assert keys(open_dataset(tmp_path / "new")) == keys(samples[1:5])
    assert done.stderr == "1 line of the --drop file matched no sample.\n"
    assert done.stdout.splitlines()[1:] == [
        *("Matched 5 of 5 lines of the --keep file.", "Matched 2 of 3 lines of the --drop file."),
        *("Left out by --keep: 3 samples.", "Left out by --drop: 1 sample."),
    ]


def test_an_empty_drop_file_drops_nothing(tmp_path, source):
    (tmp_path / "drop.txt").touch()
    assert reshard(source[0], tmp_path / "new", drop=tmp_path / "drop.txt").samples == 8


def test_a_changed_file_is_another_reshard(tmp_path, source):
    folder, samples = source
    (tmp_path / "drop.txt").write_text(samples[0]["key"])
    reshard(folder, tmp_path / "new", drop=tmp_path / "drop.txt")
    (tmp_path / "drop.txt").write_text(samples[1]["key"])
    with pytest.raises(UsageError, match=r"--drop was .*with other contents"):
        reshard(folder, tmp_path / "new", drop=tmp_path / "drop.txt")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, r"does not exist\. --keep takes"),
        (b"PK\3\4" + bytes(range(8)) * 99, r"named is .*\. --keep takes a file: parquet"),
        (b"00000000\nthe cat photo\n", "Line 2 of .* is not a key"),
        (b"00000000,http://host0.test/00000000.jpg\n", "no other columns"),
        (b"00000000 http://host0.test/00000000.jpg\n", "no other columns"),
        (b'{"url": "http://host0.test/00000000.jpg"}\n', "is not a key"),
        (b"Remove these please.\n", "is not a key"),
        (b"http://host0.test/00000000.jpg,dmca\n", "seems to mean 'http://host0.test/00000000.jpg'"),
        (b"00000000.jpg\n", "seems to mean '00000000'"),
        (b"abcdef" * 5 + b"ab", "has md5 hashes, but .* records sha256"),
        (b"99999999\n", "Nothing in the --keep file matches"),
    ],
)
def test_a_file_that_cannot_work_is_refused_before_anything_is_written(tmp_path, source, content, message):
    if content is not None:
        (tmp_path / "named").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        reshard(source[0], tmp_path / "new", keep=tmp_path / "named")
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("compute_hash", ["sha256", None])
def test_the_first_of_each_image_is_kept(tmp_path, compute_hash):
    copies = dict.fromkeys(["00000002", "00000003", "00001000", "00001004"], -1)
    samples = build(tmp_path / "old", [4, 4], copies=copies, compute_hash=compute_hash)
    assert reshard(tmp_path / "old", tmp_path / "new", drop_duplicates=True).left_out == {"drop_duplicates": 3}
    assert keys(open_dataset(tmp_path / "new")) == [k for k in keys(samples) if k not in copies or k == "00000002"]


@pytest.mark.parametrize("compute_hash", ["sha256", None])
def test_naming_a_sample_drops_its_picture_under_every_url(tmp_path, compute_hash):
    copies = dict.fromkeys(["00000002", "00000003", "00001000"], -1)
    samples = build(tmp_path / "old", [4, 4], copies=copies, compute_hash=compute_hash)
    (tmp_path / "drop.txt").write_text(samples[2]["url"])
    assert reshard(tmp_path / "old", tmp_path / "new", drop=tmp_path / "drop.txt").left_out == {"drop": 3}
    assert keys(open_dataset(tmp_path / "new")) == [key for key in keys(samples) if key not in copies]


def test_a_takedown_works_on_a_folder_of_img2datasets(tmp_path):
    samples = build_foreign(tmp_path / "old", [4, 4])
    (tmp_path / "drop.txt").write_text(f"{samples[0]['sha256']}\n{samples[5]['url']}")
    reshard(tmp_path / "old", tmp_path / "new", drop=tmp_path / "drop.txt")
    assert keys(open_dataset(tmp_path / "new")) == keys(samples[1:5] + samples[6:])


def test_a_verified_hash_names_its_sample_and_excuses_no_other_kind(tmp_path, server):
    images = [picture(0), picture(1)]
    rows = [
        f"{server.add(f'/{n}', data)},{base64.b64encode(hashlib.md5(data).digest()).decode()}"
        for n, data in enumerate(images)
    ]
    (tmp_path / "list.csv").write_text("\n".join(["url,sum", *rows]))
    run(tmp_path / "list.csv", output_folder=tmp_path / "old", verify_hash="sum,md5", compute_hash=None)
    (drop := tmp_path / "drop.txt").write_text(hashlib.sha256(images[0]).hexdigest())
    with pytest.raises(UsageError, match=r"has sha256 hashes, but .* records md5"):
        reshard(tmp_path / "old", tmp_path / "new", drop=drop)
    drop.write_text(hashlib.md5(images[0]).hexdigest())
    assert reshard(tmp_path / "old", tmp_path / "new", drop=drop).left_out == {"drop": 1}


@pytest.mark.parametrize(
    "words",
    [
        *("reshard a b --drop", "reshard a b --keep", "retry a --reasons"),
        *("--url_list", "a --blocked_domains", "a --placeholder_hashes", "a --save_additional_columns"),
    ],
)
def test_a_second_file_or_list_is_refused_rather_than_replacing_the_first(tmp_path, words):
    *command, flag = words.split()
    (tmp_path / "a").touch()
    assert f"{flag} is given twice" in run(*command, flag, "x", f"{flag}=y", cwd=tmp_path, expect=2).text
