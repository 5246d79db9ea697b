"""Each recipe's command, as its page gives it, on a generated list of the published list's shape."""

import base64
import csv
import gzip
import hashlib
import json
import re
import shlex
import subprocess
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from img2shards.options.config_file import read_config
from img2shards.options.settings import Settings
from tests.running import COMMAND, environment, markers, members, metadata, picture, run

EXAMPLES = Path(__file__).parents[1] / "dataset_examples"
CAPTIONS = ['"Moon" over 12" of snow', "a café, at night", 'a "quote that never closes', "007"]
PICTURES = [picture(seed, (800, 600)) for seed in range(len(CAPTIONS))]
IDS = [f"{number:016x}" for number in range(len(CAPTIONS))]
SCORES = [0.25, 0.5, 0.75, 1.0]
SHA256 = [hashlib.sha256(data).hexdigest() for data in PICTURES]
MD5 = [base64.b64encode(hashlib.md5(data).digest()).decode() for data in PICTURES]
WIDTHS, HEIGHTS = [800] * 4, [600] * 4


class Expected(NamedTuple):
    size: tuple[int, int] = (256, 256)
    columns: dict | None = None
    captions: list[str] = CAPTIONS
    first_shard: str = "00000"


def halves(folder, name, columns):
    """Two files' paths and columns, since a list of many files starts a shard with each."""
    folder.mkdir()
    for part in range(2):
        yield folder / name.format(part), {key: values[2 * part : 2 * part + 2] for key, values in columns.items()}


def write_parquets(folder, **columns):
    for path, part in halves(folder, "part-{:05d}.snappy.parquet", columns):
        pq.write_table(pa.table(part), path)


def write_rows(file, columns, **dialect):
    csv.writer(file, lineterminator="\n", **dialect).writerows([columns, *zip(*columns.values(), strict=True)])


def cc3m(path, urls):
    path.write_text("".join(f"{caption}\t{url}\n" for caption, url in zip(CAPTIONS, urls, strict=True)), "utf-8")
    return Expected()


def cc12m(path, urls):
    path.write_text("".join(f"{url}\t{caption}\n" for caption, url in zip(CAPTIONS, urls, strict=True)), "utf-8")
    return Expected()


def sbu(path, urls):
    path.write_text(json.dumps({"image_urls": urls, "user_ids": IDS, "captions": CAPTIONS}))
    return Expected()


def mscoco(path, urls):
    pq.write_table(pa.table({"URL": urls, "TEXT": CAPTIONS}), path)
    return Expected()


def laion400m(path, urls):
    kept = {"NSFW": ["UNLIKELY"] * 4, "similarity": SCORES, "LICENSE": ["?"] * 4}
    write_parquets(path, url=urls, caption=CAPTIONS, **kept)
    return Expected(columns=kept)


def relaion2b(path, urls):
    kept = {"similarity": SCORES, "hash": [-(2**62), 1, 2, 3], "pwatermark": SCORES, "punsafe": SCORES}
    clashing = {"key": IDS, "status": ["success"] * 4, "width": WIDTHS, "exif": ["{}"] * 4, "md5": IDS}
    write_parquets(path, url=urls, caption=CAPTIONS, **kept, **clashing)
    return Expected((512, 384), kept, first_shard="000000")


def coyo700m(path, urls):
    kept = dict.fromkeys(("clip_similarity_vitb32", "watermark_score", "aesthetic_score_laion_v2"), SCORES)
    write_parquets(path, url=urls, text=CAPTIONS, width=WIDTHS, height=HEIGHTS, **kept)
    return Expected((512, 384), kept)


def datacomp(path, urls):
    kept = {"uid": IDS, "face_bboxes": [[[0.25, 0.25, 0.5, 0.5]], [], [[0.0, 0.0, 1.0, 0.5]], []]}
    write_parquets(path, url=urls, text=CAPTIONS, sha256=SHA256, **kept)
    (path / "part-00000.npz").write_bytes(b"PK")
    return Expected((512, 384), kept, first_shard="00000000")


def recap_datacomp1b(path, urls):
    write_parquets(path, url=urls, re_caption=CAPTIONS, key=IDS, sha256=[*SHA256[:3], "0" * 64])
    return Expected((512, 384), {"input_key": IDS, "hash_mismatch": [False] * 3 + [True]}, first_shard="000000")


def redcaps(path, urls):
    for file, part in halves(path, "pics_202{}.json", {"image_id": IDS, "url": urls, "caption": CAPTIONS}):
        records = [dict(zip(part, values, strict=True)) for values in zip(*part.values(), strict=True)]
        file.write_text(json.dumps({"info": {"version": "1.0"}, "annotations": records}))
    return Expected()


def wit(path, urls):
    captions = [*CAPTIONS[:3], "two\nlines\tand a tab"]
    kept = {"language": ["en", "fr", "de", "no"], "caption_attribution_description": ["by\nsomeone"] * 4}
    kept["caption_alt_text_description"] = ["", "alt", "", ""]
    columns = {"page_url": [f"{url}.html" for url in urls], "image_url": urls}
    columns |= {"caption_reference_description": captions, **kept}
    for file, part in halves(path, "wit_v1.train.all-{:05d}-of-00010.tsv.gz", columns):
        with gzip.open(file, "wt", encoding="utf-8", newline="") as text:
            write_rows(text, part, delimiter="\t")
    return Expected(columns=kept, captions=captions)


def openimages(path, urls):
    pages = [f"{url}.html" for url in urls]
    kept = {"ImageID": IDS, "Subset": ["train"] * 4, "License": pages, "Author": ["Doe, J."] * 4}
    kept["Rotation"] = ["0", "", "90", "0"]
    others = dict.fromkeys(("OriginalLandingURL", "AuthorProfileURL", "Thumbnail300KURL"), pages)
    with path.open("w", encoding="utf-8", newline="") as text:
        write_rows(text, {**kept, "OriginalURL": urls, "Title": CAPTIONS, "OriginalMD5": MD5, **others})
    return Expected(columns=kept)


def pd12m(path, urls):
    write_parquets(path, url=urls, caption=CAPTIONS, width=WIDTHS, height=HEIGHTS)
    return Expected((512, 384))


SHAPES = (cc3m, cc12m, sbu, mscoco, laion400m, relaion2b, coyo700m, datacomp, recap_datacomp1b, redcaps, wit)
SHAPES += (openimages, pd12m)


@pytest.fixture
def urls(server):
    return [server.add(f"/photos/{number}.jpg", data) for number, data in enumerate(PICTURES)]


def assert_holds(folder, urls, expected):
    rows = metadata(folder)
    assert [(row["url"], row["caption"]) for row in rows] == list(zip(urls, expected.captions, strict=True))
    assert {(row["status"], row["width"], row["height"]) for row in rows} == {("success", *expected.size)}
    for name, values in (expected.columns or {}).items():
        assert [row[name] for row in rows] == values, name
    assert members(folder / f"{expected.first_shard}.tar")[f"{rows[0]['key']}.txt"].decode() == expected.captions[0]
    assert sum(json.loads((folder / "sizes.json").read_text()).values()) == len(urls)


def command_of(recipe):
    (block,) = re.findall(r"```sh\n(.*?)```", (EXAMPLES / f"{recipe}.md").read_text(), re.DOTALL)
    return shlex.split(block.replace("\\\n", ""))


def test_every_page_is_tested_and_listed():
    pages = {path.name for path in EXAMPLES.glob("*.md")} - {"README.md"}
    assert pages == {f"{shape.__name__}.md" for shape in SHAPES}
    assert pages == {f"{path.stem}.md" for path in EXAMPLES.glob("*.toml")}
    assert pages == set(re.findall(r"\]\((\w+\.md)\)", (EXAMPLES / "README.md").read_text()))


@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: shape.__name__)
def test_a_recipe_downloads_a_list_of_its_shape(shape, urls, tmp_path):
    program, *words = command_of(shape.__name__)
    assert program == "img2shards"
    options = read_config([EXAMPLES / f"{shape.__name__}.toml"], "download")
    expected = shape(tmp_path / options["url_list"], urls)
    (tmp_path / EXAMPLES.name).symlink_to(EXAMPLES)
    run(*words, cwd=tmp_path, env={"IMG2SHARDS_PROCESSES_COUNT": 1})
    assert_holds(tmp_path / options["output_folder"], urls, expected)


def test_the_wit_recipe_keeps_to_wikimedias_robot_policy():
    options = Settings.of(read_config([EXAMPLES / "wit.toml"], "download")).fetch
    assert options.max_per_host <= 2
    assert options.max_bandwidth * 8 <= 25_000_000
    assert "@" in options.user_agent


def test_the_tasks_of_the_slurm_array_share_the_list(urls, tmp_path):
    laion400m(tmp_path / "laion400m-list", urls)
    for task in range(2):
        variables = {"SLURM_ARRAY_TASK_ID": task, "SLURM_ARRAY_TASK_COUNT": 2}
        variables["PATH"] = f"{Path(COMMAND).parent}:{environment()['PATH']}"
        subprocess.run(["bash", EXAMPLES / "slurm.sh"], cwd=tmp_path, env=environment(variables), check=True)
        assert len(markers(tmp_path / "laion400m")) == task + 1
    assert_holds(tmp_path / "laion400m", urls, Expected())


def test_the_pods_of_the_kubernetes_job_share_the_list(urls, tmp_path):
    manifest = (EXAMPLES / "kubernetes.yaml").read_text()
    words = re.findall(r"^ +- (--\S+)$", manifest, re.MULTILINE)
    assert f"--world_size={re.search(r'completions: ([0-9]+)', manifest)[1]}" in words
    laion400m(tmp_path / "laion400m-list", urls)
    for index in range(2):
        here = {"s3://my-bucket": str(tmp_path), "/data": str(tmp_path / f"pod-{index}"), "$(RANK)": str(index)}
        run(*(re.sub("|".join(map(re.escape, here)), lambda found, here=here: here[found[0]], word) for word in words))
        assert len(markers(tmp_path / "laion400m")) == index + 1
    assert_holds(tmp_path / "laion400m", urls, Expected())
