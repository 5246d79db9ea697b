import base64
import hashlib

import pytest

import img2shards
from img2shards.downloader.hashes import Hasher
from img2shards.options.job import HashOptions
from tests.running import metadata, picture, run

BODY = picture(1)


@pytest.mark.parametrize("name", ["md5", "sha256", "sha512"])
@pytest.mark.parametrize(
    "spell",
    [
        bytes.hex,
        lambda digest: f" {digest.hex().upper()}\r",
        lambda digest: base64.b64encode(digest).decode(),
        lambda digest: base64.urlsafe_b64encode(digest).decode().rstrip("="),
    ],
)
def test_a_hash_is_verified_in_every_spelling(name, spell):
    hasher, digest = Hasher(HashOptions(compute_hash=name, verify_hash=["h", name])), hashlib.new(name, BODY).digest()
    assert hasher.check(BODY, spell(digest)) == (digest.hex(), False)
    assert hasher.check(BODY + b"!", spell(digest)).reason == "hash_mismatch"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_of_placeholders_works_however_it_was_saved(tmp_path, encoding):
    text = f"# removed\r\n\r\n{hashlib.md5(BODY).hexdigest().upper()}  gone.jpg\r\n"
    (tmp_path / "hashes").write_bytes(text.encode(encoding))
    hasher = Hasher(HashOptions(compute_hash=None, placeholder_hashes=tmp_path / "hashes"))
    assert (hasher.check(BODY, None).reason, hasher.check(b"other", None)) == ("placeholder", (None, False))


def test_a_bad_line_among_the_placeholders_is_named(tmp_path):
    (tmp_path / "hashes").write_text("0" * 32 + "\nnonsense\n")
    with pytest.raises(img2shards.UsageError, match="Line 2"):
        Hasher(HashOptions(placeholder_hashes=tmp_path / "hashes"))


def test_mismatches_fail_or_are_flagged_and_retry_still_knows_the_hash(tmp_path, server):
    right = hashlib.md5(BODY).hexdigest()
    urls = [server.add("/same.jpg", BODY), server.add("/drifted.jpg", picture(2))]
    (tmp_path / "l.csv").write_text("url,md5\n" + "".join(f"{url},{right}\n" for url in urls))
    flags = {"url_list": tmp_path / "l.csv", "verify_hash": '["md5","md5"]'}

    run("--keep_hash_mismatches", output_folder=tmp_path / "kept", **flags)
    assert [(row["status"], row["hash_mismatch"]) for row in metadata(tmp_path / "kept")] == [
        ("success", False),
        ("success", True),
    ]
    run(output_folder=tmp_path / "strict", **flags)
    assert "Recovered 0" in run("retry", tmp_path / "strict", reasons="hash_mismatch").stdout
    server.add("/drifted.jpg", BODY)
    assert "Recovered 1" in run("retry", tmp_path / "strict", reasons="hash_mismatch").stdout
