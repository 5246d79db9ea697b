"""The rules that look at pictures: near-duplicates, junk and a benchmark's images."""

import itertools

import pyarrow as pa
import pytest
from PIL import Image

import img2shards
from img2shards import open_dataset
from img2shards.curate.near_duplicates import group_numbers, hash_values
from img2shards.folder.folder import Folder
from img2shards.folder.takedowns import Takedowns, add_takedowns, read_takedowns
from tests.curate.pictures import SHADES, available_kinds, card, chain, garment, product, shirt
from tests.curate.scenes import COPIES, annotate, captions, download, dropped, needs_fashion, rows, saved, scene
from tests.dataset.building import build, reshard
from tests.running import run, snapshot
from tests.shared_data import SHARED, needs_shared

SCENES = [f"scene {seed}" for seed in range(6)]
JUNK = {
    "white": Image.new("RGB", (400, 300), "white"),
    "gradient": Image.linear_gradient("L").resize((500, 300)),
    "black": Image.new("RGB", (401, 233), "black"),
    "icon": scene(51, (48, 48)),
    "banner": scene(52, (468, 60)),
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The copies are of scene 0. They come before it, and it has more pixels than any."""
    images = {name: copy(scene(0)) for name, copy in COPIES.items()}
    images |= {name: saved(scene(seed, (800, 600))) for seed, name in enumerate(SCENES)}
    images |= {name: saved(image) for name, image in JUNK.items()}
    download(folder := tmp_path_factory.mktemp("cleaning") / "source", images, measure=True)
    return folder


def test_the_largest_of_a_group_of_near_duplicates_is_kept(source, tmp_path):
    reshard(source, tmp_path, drop_junk=True, drop_near_duplicates=True)
    assert captions(tmp_path) == SCENES


def test_junk_is_counted_by_its_rule(source, tmp_path):
    assert reshard(source, tmp_path, drop_junk=True).junk == {"tiny": 2, "blank": 3}
    assert captions(tmp_path) == [*COPIES, *SCENES]


@pytest.fixture(scope="module")
def plain_things(tmp_path_factory):
    """Pictures that hash alike, each with one copy, in a folder without measures."""
    images, copies = {}, itertools.cycle(COPIES.values())
    for (kind, make), number in itertools.product(available_kinds().items(), range(12)):
        images |= {f"{kind}-{number}": saved(image := make(number)), f"{kind}-{number} copy": next(copies)(image)}
    download(folder := tmp_path_factory.mktemp("plain") / "source", images, number_sample_per_shard=50)
    return folder, len(images) // 2


def test_cards_colours_drawings_and_small_objects_all_stay_and_their_copies_go(plain_things, tmp_path):
    folder, pictures = plain_things
    assert reshard(folder, tmp_path, drop_junk=True, drop_near_duplicates=True).left_out["drop_junk"] == 0
    kept = {row["key"]: row["caption"].split()[0] for row in rows(tmp_path)}
    assert len(set(kept.values())) == pictures
    assert len(kept) - pictures <= 0.02 * pictures
    assert all(kept[row["kept_key"]] == row["url"].split("/")[-1].removesuffix("-copy") for row in dropped(tmp_path))


@needs_fashion
def test_garments_that_hash_alike_stay(tmp_path):
    """benchmarks/curating.py takes all 10,000."""
    download(
        tmp_path / "old",
        {f"{n}": saved(garment(n), "PNG") for n in range(1500)},
        resize_mode="no",
        measure=True,
        number_sample_per_shard=1500,
    )
    hashes = hash_values(pa.array([row["phash"] for row in rows(tmp_path / "old")]))
    assert len(set(group_numbers(hashes, 4))) < 1470
    assert reshard(tmp_path / "old", tmp_path / "new", drop_near_duplicates=True, dry_run=True).samples > 1500 * 0.995


@needs_fashion
def test_close_shades_of_one_product_stay(tmp_path):
    shades = ("firebrick", "maroon", "crimson", "green", "forestgreen", "gray", "dimgray", "lightblue")
    download(tmp_path / "old", {shade: saved(product(9999, shade)) for shade in shades})
    assert reshard(tmp_path / "old", tmp_path / "new", drop_near_duplicates=True).samples == len(shades)


def test_a_dark_and_a_bright_shade_of_one_colour_stay(tmp_path):
    download(tmp_path / "old", {shade.lstrip("#"): saved(shirt(shade)) for shade in SHADES})
    assert reshard(tmp_path / "old", tmp_path / "new", drop_near_duplicates=True).samples == len(SHADES)


@pytest.mark.parametrize("size", [(640, 480), (1200, 630)])
def test_one_digit_in_small_print_tells_cards_apart(tmp_path, size):
    download(tmp_path / "old", {f"{n}": saved(card(f"Card number {n}", size, 11)) for n in range(10, 22)})
    assert (
        reshard(tmp_path / "old", tmp_path / "new", drop_junk=True, drop_near_duplicates=True, distance=12).samples
        == 12
    )


def test_worker_processes_come_to_the_same_choice(plain_things, tmp_path, monkeypatch):
    folder, flags = plain_things[0], {"drop_near_duplicates": True, "split": "a=0.5,b=0.5"}
    reshard(folder, tmp_path, **flags)
    monkeypatch.setattr("img2shards.curate.selection.pictures._BATCH", 20)
    assert img2shards.reshard(folder, tmp_path, processes_count=2, log_format="none", **flags).written == 0


def test_a_sample_is_dropped_only_as_a_copy_of_one_that_is_kept(tmp_path):
    download(tmp_path / "old", {name: saved(image) for name, image in chain().items()})
    reshard(tmp_path / "old", tmp_path / "new", drop_near_duplicates=True)
    assert captions(tmp_path / "new") == ["dark", "bright"]


@pytest.mark.parametrize("rule", ["drop_duplicates", "drop_near_duplicates"])
@pytest.mark.parametrize("poor", ["", " ", "IMG_2041", "my cat.JPG"])
def test_a_real_caption_is_not_traded_for_an_empty_one_or_a_file_name(tmp_path, rule, poor):
    small = saved(scene(0))
    first = small if rule == "drop_duplicates" else saved(scene(0, (800, 600)))
    download(tmp_path / "old", {poor: first, "a cat": small}, {"kind": ["dog", "cat"]}, label_col="kind")
    reshard(tmp_path / "old", tmp_path / "new", notice=(notices := []).append, **{rule: True})
    assert captions(tmp_path / "new") == ["a cat"]
    assert "is 'dog', and 000001 is 'cat'" in notices[0]


@pytest.mark.parametrize("hashes", ["sha256", "md5"])
@pytest.mark.parametrize(
    "modes",
    [("border", "no"), ("center_crop", "border"), ("keep_ratio", "center_crop"), ("center_crop", "center_crop")],
)
def test_a_benchmarks_images_are_taken_out_under_any_resize_mode(tmp_path, modes, hashes):
    images = {f"scene {seed}": saved(scene(seed, (500, 300))) for seed in range(4)}
    download(tmp_path / "source", images, resize_mode=modes[0], measure=True)
    benchmark = {"a": images["scene 0"], "b": COPIES["halved"](scene(2, (500, 300))), "c": saved(scene(99))}
    download(tmp_path / "benchmark", benchmark, resize_mode=modes[1], image_size=224, compute_hash=hashes)
    if hashes == "sha256":
        annotate(tmp_path / "benchmark")
    reshard(tmp_path / "source", tmp_path / "train", drop_similar_to=tmp_path / "benchmark")
    assert captions(tmp_path / "train") == ["scene 1", "scene 3"]


def test_the_record_names_each_dropped_sample_and_leads_later_commands_to_the_kept_one(source, tmp_path):
    old, (first, second, third) = {row["caption"]: row for row in rows(source)}, (tmp_path / name for name in "abc")
    reshard(source, first, where="caption != 'scene 5'", drop_junk=True, drop_near_duplicates=True)
    found = {row["key"]: row for row in dropped(first)}
    assert len(found) == 11
    assert [tuple(found[old[name]["key"]].values())[2:] for name in ("scene 5", "icon", "webp")] == [
        (old["scene 5"]["url"], old["scene 5"]["sha256"], "where", None, None),
        (old["icon"]["url"], old["icon"]["sha256"], "drop_junk", "tiny", None),
        (old["webp"]["url"], old["webp"]["sha256"], "drop_near_duplicates", None, old["scene 0"]["key"]),
    ]
    build(tmp_path / "other", [1])
    reshard([tmp_path / "other", first], second)
    (tmp_path / "drop.txt").write_text(old["webp"]["url"])
    reshard(second, third, drop=tmp_path / "drop.txt")
    assert captions(third)[1:] == SCENES[1:5]


def test_what_one_source_has_taken_down_does_not_come_back_from_another(source, tmp_path):
    build(tmp_path / "other", [1])
    record = Takedowns(urls=frozenset(["http://images.test/webp"]))
    add_takedowns(Folder(tmp_path / "other"), record)
    assert reshard([tmp_path / "other", source], tmp_path / "new").left_out == {"takedown": 6}
    assert read_takedowns(Folder(tmp_path / "new")) == record


def test_a_dry_run_prints_what_each_rule_removes_and_writes_nothing(source, tmp_path):
    before = snapshot(source)
    flags = {"where": "caption != 'png'", "drop_junk": True, "drop_near_duplicates": True, "dry_run": True}
    assert run("reshard", source, tmp_path / "new", **flags).stdout.splitlines()[1:] == [
        "Left out by --where: 1 sample.",
        "Left out by --drop_junk: 5 samples (2 tiny, 3 blank).",
        "Left out by --drop_near_duplicates: 4 samples.",
        "Nothing was written.",
    ]
    assert (list(tmp_path.iterdir()), snapshot(source)) == ([], before)


@needs_shared
def test_copies_of_real_photos_are_found_and_the_photos_all_stay(tmp_path):
    images, copies = {}, list(COPIES.values())
    for number, path in enumerate(sorted((SHARED / "photos").glob("*.jpg"))):
        with Image.open(path) as photo:
            images |= {path.stem: path.read_bytes(), f"{path.stem} copy": copies[number % 5](photo.convert("RGB"))}
    download(tmp_path / "source", images, measure=True, number_sample_per_shard=1000)
    reshard(tmp_path / "source", tmp_path / "distinct", drop_near_duplicates=True)
    kept, photos = captions(tmp_path / "distinct"), len(images) // 2
    assert len({caption.split()[0] for caption in kept}) == photos
    assert len(kept) - photos <= 0.02 * photos
    reshard(tmp_path / "source", tmp_path / "sound", drop_junk=True, where="caption NOT LIKE '% copy'")
    assert len(open_dataset(tmp_path / "sound")) >= 0.99 * photos
