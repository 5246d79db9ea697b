"""The commands of the README, docs/curating.md and the recipes for fine-tuning, run as they are printed."""

import itertools
import json
import re
import tomllib
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from tests.curate.pictures import COPIES, available_kinds, saved, scene
from tests.curate.scenes import captions, download
from tests.manual import ROOT, blocks, take

PAGE = (ROOT / "docs/curating.md").read_text()
_, (_, TRIGGER_WORD), (_, KOHYA_CONFIG), _ = blocks("docs/guides/fine-tuning.md")


def block(heading, language="sh"):
    return re.search(rf"(?ms)^#+ {heading}\n.*?^```{language}\n(.*?)^```", PAGE)[1]


def indented(start):
    return re.search(rf"(?m)^    (img2shards {start}.*)", PAGE)[1]


def shell(script, cwd):
    take(("sh", script, []), cwd)


def test_four_commands_keep_each_distinct_picture_of_a_mixed_list_once(server, tmp_path):
    images, copies = (
        {"blank": saved(Image.new("RGB", (300, 300))), "banner": saved(scene(9, (468, 60))), "page": b"<p>"},
        itertools.cycle(COPIES.values()),
    )
    pictures = {
        f"{kind}-{n}": make(n) for kind, make in (available_kinds() | {"photo": scene}).items() for n in range(16)
    }
    for name, image in pictures.items():
        images |= {f"{name} copy": next(copies)(image), name: saved(image)}
    lines = [f"{caption}\t{server.add(f'/{n}', body)}\n" for n, (caption, body) in enumerate(images.items())]
    (tmp_path / "cc3m.tsv").write_text("".join(["caption\turl\n", *lines]))
    _, commands = blocks("README.md")[2]
    assert len(commands.splitlines()) == 4
    shell(commands, tmp_path)
    kept = captions(tmp_path / "clean/train") + captions(tmp_path / "clean/val")
    assert Counter(caption.split()[0] for caption in kept) == dict.fromkeys(pictures, 1)


def test_the_pages_commands_clean_filter_and_split_again(server, tmp_path):
    images = {f"scene {seed}": saved(scene(seed, (160, 120))) for seed in range(40)}
    images["halved"] = COPIES["halved"](scene(0, (160, 120)))
    urls = [server.add(f"/{n}", body) for n, body in enumerate(images.values())]
    pq.write_table(pa.table({"url": urls, "caption": list(images)}), tmp_path / "list.parquet")
    (tmp_path / "my_module.py").write_text(block("Steps of your own", "python"))
    script = [block("From a list to a clean set"), *map(indented, ("annotate", "reshard raw best", "reshard clean"))]
    shell("\n".join(script), tmp_path)
    first, second = (
        {side: sorted(captions(tmp_path / name / side)) for side in ("train", "val")} for name in ("clean", "clean2")
    )
    assert first == second
    assert sorted(first["train"] + first["val"]) == sorted(images)[1:]
    assert len(captions(tmp_path / "best")) == 12


def fine_tuning_sets(folder):
    """Runs the recipe, and gives the caption that each image should have."""
    images = {"a dog on grass": saved(scene(0)), "": saved(scene(1, (300, 500))), 'the "é" sign': saved(scene(2))}
    download(folder / "clean", images, resize_mode="no", number_sample_per_shard=2)
    shell(TRIGGER_WORD, folder)
    return ["sks, a dog on grass", "sks", 'sks, the "é" sign']


def test_kohya_finds_a_caption_beside_each_image_and_diffusers_a_column_text(tmp_path):
    expected = fine_tuning_sets(tmp_path)
    [subset] = tomllib.loads(KOHYA_CONFIG)["datasets"][0]["subsets"]
    images = sorted((tmp_path / subset["image_dir"]).glob("*.jpg"))
    assert [path.with_suffix(subset["caption_extension"]).read_text() for path in images] == expected
    lines = list(map(json.loads, (tmp_path / "diffusers/metadata.jsonl").read_text().splitlines()))
    assert [line["text"] for line in lines] == expected
    assert [(tmp_path / "diffusers" / line["file_name"]).read_bytes() for line in lines] == list(
        map(Path.read_bytes, images)
    )
