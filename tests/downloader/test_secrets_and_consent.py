"""What a job must not store, and what it must go on refusing."""

import base64
import hashlib
import io
import json
import shutil

import pyarrow as pa
import pytest
from PIL import ExifTags, Image

import img2shards
from img2shards.execution.engine import Engine
from img2shards.folder.folder import Folder
from img2shards.folder.takedowns import Takedowns, add_takedowns
from img2shards.records import Failure
from tests.inline import Inline
from tests.others import another_reader, another_rewrite, another_run
from tests.running import fingerprints, metadata, picture, serve_pictures, snapshot, write_list

QUIET = {"processes_count": 1, "log_format": "none", "retries": 0}
USUAL = QUIET | {"image_size": 32}


def reasons(folder):
    return [row["reason"] for row in metadata(folder)]


def stored_bytes(folder):
    """Everything in the folder, with the parquet files uncompressed."""
    return repr(metadata(folder)).encode() + b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


def signed(server, secret, down=()):
    """Rows 0 and 1 need a signature, and row 2 a password."""

    def handle(request):
        number, password = int(request.path[1]), base64.b64encode(f"me:{secret}".encode()).decode()
        allowed = request.target.endswith(secret) or request.headers["Authorization"] == f"Basic {password}"
        request.reply(picture(number), 500 if number in down else 200 if allowed else 403)

    urls = [server.route(f"/{number}.jpg", handle) for number in range(3)]
    return [*(f"{url}?X-Amz-Signature={secret}" for url in urls[:2]), urls[2].replace("//", f"//me:{secret}@")]


def test_secrets_are_used_but_not_stored_and_retry_and_repair_take_them_from_the_list(server, tmp_path):
    listed, out = write_list(tmp_path / "list.tsv", signed(server, "sesame", down=(1, 2))), tmp_path / "out"
    img2shards.download(listed, output_folder=out, **USUAL)
    assert reasons(out) == [None, "http_500", "http_500"]
    assert b"sesame" not in stored_bytes(out)

    listed.unlink()
    before = snapshot(out)
    with pytest.raises(img2shards.Img2ShardsError, match=r"2 of the rows were not retried.*--url_list"):
        img2shards.retry(out, **QUIET)
    assert snapshot(out) == before

    renewed = write_list(tmp_path / "renewed.tsv", signed(server, "barley"))
    assert img2shards.retry(out, url_list=renewed, **QUIET).recovered == 2
    whole = fingerprints(out)
    (out / "00000.tar").unlink()
    assert img2shards.verify(out, repair=True, **QUIET).rowless == ["00000"]
    assert img2shards.verify(out, repair=True, url_list=renewed, **QUIET).ok
    assert fingerprints(out) == whole
    assert b"barley" not in stored_bytes(out)


def test_no_spool_and_no_other_column_holds_a_secret(tmp_path):
    url, mirror = "http://me:sesame@127.0.0.1/a.jpg", "http://127.0.0.2/a.jpg?sv=1&sig=sesame"
    table = pa.table({"url": [url, url + "2"], "mirror": [mirror] * 2, "file": [{"urls": [url]}] * 2})
    options = {"url_list": table, "fallback_url_col": "mirror", "save_additional_columns": "all"}
    inline = Inline({url + "2": Failure("timeout", f"{url} was silent")})
    with pytest.raises(KeyError):
        inline.download(output_folder=tmp_path, **options)
    assert b"was silent" in stored_bytes(tmp_path)
    assert b"sesame" not in stored_bytes(tmp_path / "_img2shards/spools")
    (tmp_path / "_img2shards/run.log").unlink()  # It has the test's own KeyError.
    inline.replies[url] = picture(0)
    assert inline.download(output_folder=tmp_path, **options).saved == 1
    assert b"sesame" not in stored_bytes(tmp_path)


def test_a_list_that_is_signed_anew_is_the_same_list(server, tmp_path):
    listed, options = tmp_path / "list.tsv", USUAL | {"output_folder": tmp_path / "out", "number_sample_per_shard": 1}
    img2shards.download(write_list(listed, signed(server, "sesame")), limit=1, **options)
    assert img2shards.download(write_list(listed, signed(server, "open")), **options).saved == 3
    assert server.count() == 3


def test_consent_options_stay_with_the_job_until_they_are_replaced(server, tmp_path):
    urls = [url.replace("127.0.0.1", "localhost") for url in serve_pictures(server, 4)]
    (domains := tmp_path / "domains.txt").write_text("localhost")
    options = USUAL | {"url_list": urls, "output_folder": (out := tmp_path / "out")}
    img2shards.download(limit=1, blocked_domains=domains, **options)
    img2shards.download(limit=2, **options)
    img2shards.retry(out, reasons="all", **QUIET)
    assert (reasons(out), server.count()) == (["blocked_domain"] * 2, 0)
    img2shards.download(limit=3, blocked_domains=None, **options)
    img2shards.retry(out, blocked_domains=domains, **QUIET)
    img2shards.download(**options)
    assert reasons(out) == ["blocked_domain", "blocked_domain", None, "blocked_domain"]


def test_each_list_is_judged_by_its_first_hosts_once(tmp_path):
    def chosen(run, *args, **options):
        run(*args, **options)
        segments = json.loads((tmp_path / "_img2shards/job.json").read_text())["segments"]
        return inline.public_only[-1], [segment["public_only"] for segment in segments]

    own, public = ["http://10.0.0.1/a", "http://10.0.0.2/a"], ["http://8.0.0.1/a", "http://8.0.0.2/a", "http://[::1]/a"]
    inline = Inline(dict.fromkeys([*own, *public, *(url + "b" for url in public)], Failure("http_500", "")))
    assert chosen(inline.download, url_list=own, output_folder=tmp_path) == (False, [False])
    extend = {"url_list": public, "output_folder": tmp_path, "incremental_mode": "extend"}
    assert chosen(inline.download, **extend) == (True, [False, True])
    inline.retry(tmp_path)
    assert inline.public_only[-2:] == [False, True]
    inline.retry(tmp_path, public_only=True)
    inline.retry(tmp_path)
    assert inline.public_only[-4:] == [True] * 4


def test_reuse_takes_no_image_that_came_through_a_blocked_host(server, tmp_path):
    direct = serve_pictures(server, 3)
    detour = server.add("/detour", b"", 302, {"Location": direct[1]}).replace("127.0.0.1", "localhost")
    urls = [direct[0], server.add("/moved", b"", 302, {"Location": detour}), server.add("/2.jpg", b"", 500)]
    (domains := tmp_path / "domains.txt").write_text("localhost")
    img2shards.download(urls, output_folder=tmp_path / "old", **USUAL)
    server.add("/2.jpg", picture(2))
    assert img2shards.retry(tmp_path / "old", **QUIET).recovered == 1
    assert img2shards.download(urls, output_folder=tmp_path / "copy", reuse=tmp_path / "old", **USUAL).reused == 3

    options = USUAL | {"reuse": tmp_path / "copy", "blocked_domains": domains}
    assert img2shards.download(urls, output_folder=tmp_path / "new", **options).reused == 2
    assert reasons(tmp_path / "new") == [None, "blocked_domain", None]


def test_no_run_brings_back_a_picture_that_was_taken_down(tmp_path):
    urls, old = [f"http://127.0.0.1/{number}" for number in range(5)], tmp_path / "old"
    inline = Inline(
        dict(zip(urls, [picture(0), Failure("http_500", ""), picture(2), picture(9), picture(4)], strict=True))
    )
    listed = write_list(tmp_path / "list.tsv", urls[:3])
    inline.download(url_list=listed, output_folder=old)
    gone = Takedowns(frozenset([urls[0]]), frozenset([hashlib.sha256(picture(9)).hexdigest()]))
    add_takedowns(Folder(old), gone)
    inline.replies[urls[1]], inline.asked = picture(9), []
    inline.retry(old)
    inline.download(url_list=write_list(listed, [*urls, urls[0]]), output_folder=old)
    (old / "00000.parquet").unlink()
    inline.repair(old)
    expected = ["taken_down", "taken_down", None, "taken_down", None, "taken_down"]
    assert (reasons(old), urls[0] in inline.asked) == (expected, False)
    assert [row["caption"] for row in metadata(old)] == [None, None, "caption 2", None, "caption 4", None]
    inline.download(url_list=listed, output_folder=tmp_path / "new", reuse=old)
    assert (reasons(tmp_path / "new"), urls[0] in inline.asked) == (expected, False)


def test_reuse_leaves_private_exif_behind_unless_it_is_asked_for(tmp_path):
    exif, url, body = Image.Exif(), "http://127.0.0.1:1/a.jpg", io.BytesIO()
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.BodySerialNumber], exif[ExifTags.Base.Artist] = "sesame", "Anon"
    Image.open(io.BytesIO(picture(0))).save(body, "JPEG", exif=exif)
    Inline({url: body.getvalue()}).download(url_list=[url], output_folder=tmp_path / "old", keep_private_exif=True)
    assert b"sesame" in stored_bytes(tmp_path / "old")
    assert img2shards.download([url], output_folder=tmp_path / "new", reuse=tmp_path / "old", **QUIET).reused == 1
    assert (b"Anon" in stored_bytes(tmp_path / "new"), b"sesame" in stored_bytes(tmp_path / "new")) == (True, False)
    with pytest.raises(img2shards.UsageError, match="--keep_private_exif was False"):
        img2shards.download([url], output_folder=tmp_path / "last", reuse=tmp_path / "new", keep_private_exif=True)


def test_reuse_stops_at_a_shard_that_was_replaced_in_spite_of_the_lock(tmp_path, monkeypatch):
    urls, old = [f"http://127.0.0.1:1/{number}" for number in range(2)], tmp_path / "old"
    inline = Inline({urls[0]: Failure("http_500", ""), urls[1]: picture(1)})
    inline.download(url_list=urls, output_folder=old)
    inline.replies[urls[0]] = picture(0)
    inline.retry(retried := shutil.copytree(old, tmp_path / "retried"))

    def replace_shard(self, text):
        if "samples to reuse" in text:
            shutil.copytree(retried, old, dirs_exist_ok=True)

    monkeypatch.setattr(Engine, "notice", replace_shard)
    with pytest.raises(img2shards.TemporaryError, match="was replaced while --reuse read it"):
        img2shards.download(urls, output_folder=tmp_path / "new", reuse=old, **QUIET)


def test_a_folder_is_not_rewritten_under_its_reader_nor_read_under_a_rewrite(tmp_path):
    urls, old = [f"http://127.0.0.1/{number}" for number in range(3)], tmp_path / "old"
    inline = Inline({urls[0]: picture(0), urls[1]: Failure("http_500", ""), urls[2]: picture(2)})
    inline.download(url_list=urls, output_folder=old, limit=2)
    inline.replies[urls[1]], before = picture(1), fingerprints(old)
    with another_reader(old), another_reader(old):
        with pytest.raises(img2shards.TemporaryError, match="is being read"):
            inline.retry(old)
        with pytest.raises(img2shards.TemporaryError, match="is being read"):
            inline.download(url_list=urls, output_folder=old, incremental_mode="overwrite")
        assert fingerprints(old) == before
        assert inline.download(url_list=urls, output_folder=old).rows == 3
    with (
        another_run(old, "retry"),
        another_rewrite(old),
        pytest.raises(img2shards.TemporaryError, match=r"being rewritten by another run \(retry"),
    ):
        inline.download(url_list=urls, output_folder=tmp_path / "new", reuse=old)
    assert inline.retry(old).recovered == 1


def test_a_download_that_reuses_a_folder_holds_off_its_retry(server, tmp_path):
    urls, old, refused = serve_pictures(server, 2), tmp_path / "old", []
    inline = Inline({urls[0]: picture(0), urls[1]: Failure("http_500", "")})
    inline.download(url_list=urls, output_folder=old, image_size=32)

    def retry_meanwhile(request):
        try:
            img2shards.retry(old, **QUIET)
        except img2shards.TemporaryError as error:
            refused.append(error.exit_code)
        request.reply(picture(2))

    listed = [urls[0], server.route("/2.jpg", retry_meanwhile)]
    summary = img2shards.download(listed, output_folder=tmp_path / "new", reuse=old, timeout=60, **USUAL)
    assert (summary.reused, summary.saved, refused) == (1, 2, [75])


@pytest.mark.parametrize("command", ["estimate", "retry"])
def test_a_header_without_a_host_never_goes_to_the_lists_second_host(tmp_path, server, command):
    first = serve_pictures(server, 2)
    second = [server.add(f"/second-{n}.jpg", b"", 500).replace("127.0.0.1", "localhost") for n in range(12)]
    url_list = write_list(tmp_path / "list.tsv", [*first, *second])
    img2shards.download(url_list, output_folder=tmp_path / "raw", number_sample_per_shard=2, **USUAL)
    given = url_list if command == "estimate" else tmp_path / "raw"
    before = [server.count(f"/second-{n}.jpg") for n in range(12)]
    with pytest.raises(img2shards.UsageError, match="the list also has localhost"):
        getattr(img2shards, command)(given, header="X-Key: a", **QUIET)
    assert [server.count(f"/second-{n}.jpg") for n in range(12)] == before
