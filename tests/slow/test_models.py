"""Real models on our shards: open_clip's training entry point, and the example step."""

import json
import re
import subprocess
import sys

import img2shards
from tests.curate.scenes import download, rows
from tests.dataset.building import build
from tests.running import environment, run
from tests.shared_data import SHARED, needs_shared
from tests.slow.readers import OFFLINE, ROOT, require, unavailable

require("open_clip_train", "timm")

TINY_CLIP = {
    "embed_dim": 16,
    "vision_cfg": {"image_size": 32, "layers": 1, "width": 64, "patch_size": 16},
    "text_cfg": {"context_length": 16, "vocab_size": 49408, "width": 16, "heads": 1, "layers": 1},
}
TRAIN = """
import sys, open_clip, open_clip_train.main
open_clip.add_model_config("tiny.json")
open_clip_train.main.main(sys.argv[1:])
"""


def test_open_clip_trains_for_an_epoch_whose_length_it_takes_from_our_files(tmp_path):
    build(tmp_path / "raw")
    img2shards.reshard(tmp_path / "raw", tmp_path / "shards", shard_count=2, drop_remainder=True, shuffle=True)
    (tmp_path / "tiny.json").write_text(json.dumps(TINY_CLIP))
    flags = (
        "--train-data shards/{00000..00001}.tar --dataset-type webdataset --model tiny --device cpu --precision fp32"
    )
    flags += " --workers 2 --batch-size 7 --epochs 1 --warmup 1 --log-every-n-steps 1 --name run"
    older_webdataset = next(ROOT.glob(".venv-open-clip/lib/*/site-packages"), None) or unavailable(".venv-open-clip")
    command, env = (
        [sys.executable, "-c", TRAIN, *flags.split()],
        environment(OFFLINE | {"PYTHONPATH": older_webdataset}),
    )
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-4000:]
    assert re.findall(r"Train Epoch: 0 \[ ?(\d+)/28.* Loss: \d", done.stderr) == ["7", "14", "21", "28"]
    assert (tmp_path / "logs/run/checkpoints/epoch_1.pt").exists()


@needs_shared
def test_the_example_step_names_the_animals_in_real_photos(tmp_path):
    """It fetches the model's weights from the Hub, the first time."""
    names = ("african_elephant", "african_grey", "admiral")
    download(tmp_path / "shards", {name: (SHARED / f"photos/{name}.jpg").read_bytes() for name in names})
    quiet = {"HF_HUB_DISABLE_TELEMETRY": 1}
    run("annotate", tmp_path / "shards", step="examples.imagenet_step:Classify", cwd=ROOT, env=quiet)
    for row, word in zip(rows(tmp_path / "shards"), ("elephant", "grey", "admiral"), strict=True):
        assert word in row["imagenet_class"] or row["imagenet_class"] == "tusker"
        assert 0.2 < row["confidence"] <= 1
