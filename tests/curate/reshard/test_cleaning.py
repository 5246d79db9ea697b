"""The rules that look at pictures: near-duplicates, junk and a benchmark's images."""

import pytest
from PIL import Image, ImageFilter

from img2shards import UsageError, open_dataset
from tests.curate.scenes import COPIES, annotate, captions, download, saved, scene
from tests.dataset.building import build, reshard
from tests.running import run, snapshot
from tests.shared_data import SHARED, needs_shared

SCENES = [f"scene {seed}" for seed in range(6)]
JUNK = {
    "white": Image.new("RGB", (400, 300), "white"),
    "gradient": Image.linear_gradient("L").resize((500, 300)),
    "smear": scene(50).filter(ImageFilter.GaussianBlur(25)),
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
    assert reshard(source, tmp_path, drop_junk=True).junk == {"tiny": 2, "blank": 1, "flat": 2}
    assert captions(tmp_path) == [*COPIES, *SCENES]


def test_a_benchmarks_images_are_taken_out_whatever_their_size_and_padding(source, tmp_path):
    images = {"a": COPIES["halved"](scene(0)), "b": COPIES["webp"](scene(3)), "c": saved(scene(99))}
    download(tmp_path / "benchmark", images, resize_mode="no")
    with pytest.raises(UsageError, match=r"img2shards annotate \S+benchmark --step measures"):
        reshard(source, tmp_path / "train", drop_similar_to=tmp_path / "benchmark")
    annotate(tmp_path / "benchmark")
    reshard(source, tmp_path / "train", drop_similar_to=tmp_path / "benchmark")
    assert captions(tmp_path / "train") == ["scene 1", "scene 2", "scene 4", "scene 5", *JUNK]


def test_a_dry_run_prints_what_each_rule_removes_and_writes_nothing(source, tmp_path):
    before = snapshot(source)
    flags = {"where": "caption != 'png'", "drop_junk": True, "drop_near_duplicates": True, "dry_run": True}
    assert run("reshard", source, tmp_path / "new", **flags).stdout.splitlines()[1:] == [
        "Left out by --where: 1 sample.",
        "Left out by --drop_junk: 5 samples (2 tiny, 1 blank, 2 flat).",
        "Left out by --drop_near_duplicates: 4 samples.",
        "Nothing was written.",
    ]
    assert (list(tmp_path.iterdir()), snapshot(source)) == ([], before)


@pytest.mark.parametrize("rule", ["drop_junk", "drop_near_duplicates"])
def test_a_folder_without_measures_is_refused_with_the_command_that_adds_them(tmp_path, rule):
    build(tmp_path / "source")
    with pytest.raises(UsageError, match=r"img2shards annotate \S+source --step measures"):
        reshard(tmp_path / "source", tmp_path / "new", **{rule: True})
    assert not (tmp_path / "new").exists()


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
    assert len(kept) - photos <= 0.03 * photos
    reshard(tmp_path / "source", tmp_path / "sound", drop_junk=True, where="caption NOT LIKE '% copy'")
    assert len(open_dataset(tmp_path / "sound")) >= 0.99 * photos
