"""--reuse: images come from an earlier download where that is right, and from the network otherwise."""

import hashlib
import json

import pyarrow as pa
import pytest

import img2shards
from img2shards.downloader.reuse import looks_made_with
from img2shards.formats.samples import StoredSample
from img2shards.images.pipeline import Pipeline
from img2shards.options.images import ImageOptions
from tests.folder.img2dataset_output import write_output
from tests.inline import Inline
from tests.running import fingerprints, members, metadata, picture, run, snapshot, write_list
from tests.shared_data import SHARED

BODIES = [picture(number, (60 + 10 * number, 50 + 10 * number)) for number in range(8)]
SHA256 = [hashlib.sha256(body).hexdigest() for body in BODIES]
USUAL = {"image_size": 32, "number_sample_per_shard": 3}


@pytest.fixture
def urls(server):
    return [server.url(f"/{number}.jpg", "localhost" if number == 1 else "127.0.0.1") for number in range(len(BODIES))]


def made(folder, urls, rows, **options):
    """A download from when every link was alive. Now the server has only what a test adds."""
    Inline(dict(zip(urls, BODIES, strict=True))).download(url_list=rows, output_folder=folder, **USUAL | options)
    return folder


def reusing(old, rows, **options):
    new = old.with_name("new")
    usual = USUAL | {"processes_count": 1, "log_format": "none", "retries": 0}
    summary = img2shards.download(rows, output_folder=new, reuse=old, **usual | options)
    return summary, [row["reason"] for row in metadata(new)]


def test_a_revised_list_with_a_looser_filter_gives_the_shards_that_live_links_would(server, urls, tmp_path):
    old = made(tmp_path / "old", urls, urls[:7], min_image_size=55)
    revised = write_list(tmp_path / "revised.tsv", [*urls[::-1], urls[3]])
    expected = made(tmp_path / "expected", urls, revised, caption_col="caption")
    before = snapshot(old)
    for number in (0, 7):
        server.add(f"/{number}.jpg", BODIES[number])
    text = run(revised, output_folder=tmp_path / "new", reuse=old, caption_col="caption", **USUAL).text
    assert "This run reused 7 images.\nThis run fetched 2 rows" in text
    assert sorted(request.path for request in server.requests) == ["/0.jpg", "/7.jpg"]
    assert (fingerprints(tmp_path / "new"), snapshot(old)) == (fingerprints(expected), before)
    assert not list((tmp_path / "new/_img2shards/spools").iterdir())


@pytest.mark.parametrize(
    "keeping",
    [
        {"disable_all_reencoding": True, "compute_hash": None, "output_format": "files"},
        {"skip_reencode": True, "resize_mode": "no", "output_format": "parquet"},
    ],
)
def test_kept_originals_serve_any_settings(server, urls, tmp_path, keeping):
    settings = {"resize_mode": "center_crop", "encode_format": "webp", "compute_hash": "md5", "min_image_size": 55}
    summary, _ = reusing(made(tmp_path / "old", urls, urls, **keeping), urls, **settings)
    assert (summary.reused, summary.reasons, server.count()) == (7, {"filtered": 1}, 0)
    assert fingerprints(tmp_path / "new") == fingerprints(made(tmp_path / "expected", urls, urls, **settings))


def test_todays_rules_hold_and_nothing_wrong_or_damaged_is_taken(server, urls, tmp_path):
    box = [[0.1, 0.1, 0.6, 0.6]]
    rows = {"url": urls, "boxes": [[], [], [], [], [], box, box, []], "sha": SHA256}
    old = made(tmp_path / "old", urls, pa.table(rows), bbox_col="boxes")
    data = (old / "00002.tar").read_bytes()
    image = members(old / "00002.tar")["000021.jpg"]
    (old / "00002.tar").write_bytes(data.replace(image, image[:-9] + bytes(9)))
    (tmp_path / "domains.txt").write_text("localhost")
    (tmp_path / "hashes.txt").write_text(SHA256[2])
    rows |= {"boxes": [[], [], [], [], box, [], box, []], "sha": [*SHA256[:3], "0" * 64, *SHA256[4:]]}
    today = {"blocked_domains": tmp_path / "domains.txt", "placeholder_hashes": tmp_path / "hashes.txt"}
    today |= {"verify_hash": ["sha", "sha256"], "bbox_col": "boxes", "min_image_size": 55}
    summary, reasons = reusing(old, pa.table(rows), **today)
    assert reasons == ["filtered", "blocked_domain", *["http_404"] * 4, None, "http_404"]
    assert (summary.reused, summary.not_reused, server.count()) == (1, 7, 5)


@pytest.mark.parametrize("format_name", ["webdataset", "parquet", "files"])
def test_img2datasets_own_output_is_reused_byte_for_byte(tmp_path, format_name):
    if not (source := SHARED / "img2dataset-output").is_dir():
        pytest.skip("../shared is absent")
    (old := tmp_path / "old").symlink_to(source / format_name)
    saved = [row for row in metadata(old) if row["status"] == "success"][::-1]
    options = {"image_size": 256, "number_sample_per_shard": 100}
    summary, _ = reusing(old, [row["url"] for row in saved], **options)
    assert (summary.reused, summary.fetched_rows) == (25, 0)
    assert [row["sha256"] for row in metadata(tmp_path / "new")] == [row["sha256"] for row in saved]
    theirs = {name: data for path in source.glob("webdataset/*.tar") for name, data in members(path).items()}
    assert members(tmp_path / "new/00000.tar")["0000000.jpg"] == theirs[f"{saved[0]['key']}.jpg"]
    with pytest.raises(img2shards.UsageError, match="is not what --image_size 256 --resize_mode center_crop gives"):
        reusing(old, [saved[0]["url"]], resize_mode="center_crop", **options)


def test_a_cut_tar_of_img2datasets_gives_what_it_still_has(tmp_path):
    old = write_output(tmp_path) / "webdataset"
    (old / "00001.tar").write_bytes((old / "00001.tar").read_bytes()[:100])
    (old / "00002.parquet").write_text("torn")
    summary, _ = reusing(old, tmp_path / "list.csv", image_size=256, resize_mode="center_crop", limit=3)
    assert (summary.reused, summary.saved) == (3, 3)


def test_without_settings_a_sample_must_show_that_it_fits():
    def fits(made_with, wanted, **fields):
        stored = Pipeline(ImageOptions(**made_with)).process(picture(0, (500, 333)))
        fields |= {"width": stored.width, "height": stored.height, "original_width": 500, "original_height": 333}
        return looks_made_with(ImageOptions(**wanted), StoredSample("0", {"jpg": stored.data}), fields, assumed=True)

    choices = [{"resize_mode": mode} for mode in ("no", "border", "keep_ratio", "keep_ratio_largest", "center_crop")]
    for made_with in (*choices, {"image_size": 250}):
        assert [fits(made_with, wanted) for wanted in choices] == [made_with == wanted for wanted in choices]
    assert not fits({}, {"border_color": "black"})
    sideways = json.dumps({"Image Orientation": "Rotated 90 CW"})
    assert [fits({}, {"apply_exif_orientation": turn}, exif=sideways) for turn in (True, False)] == [False, True]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reuse": "absent"}, "--reuse: absent is missing or empty"),
        ({"reuse": "old/00000.tar"}, "is a file"),
        ({"output_folder": "./old/", "incremental_mode": "overwrite"}, "is the output folder too"),
        ({"image_size": 64}, "kept no originals.*--image_size was 32, and is now 64"),
        ({"encode_quality": 80, "dry_run": True}, "--encode_quality was 95"),
        ({"compute_hash": "md5"}, "it has no md5 hashes"),
        ({"measure": True}, "it has no measures"),
        ({"respect_robots_txt": True}, "without regard to robots.txt"),
        ({"disallowed_header_directives": ["noai", "nofollow"]}, "without regard to the directive nofollow"),
    ],
)
def test_a_folder_with_nothing_to_give_is_refused_before_anything_happens(
    server, urls, tmp_path, monkeypatch, options, message
):
    monkeypatch.chdir(tmp_path)
    made("old", urls, urls[:2])
    before = snapshot(tmp_path)
    with pytest.raises(img2shards.UsageError, match=message):
        img2shards.download(urls, **USUAL | {"reuse": "old", "output_folder": "new"} | options)
    assert (server.count(), snapshot(tmp_path), (tmp_path / "new").exists()) == (0, before, False)
