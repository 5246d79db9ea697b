"""What reshard writes, read by Hugging Face datasets with no further command."""

import json
import subprocess
import sys

from tests.curate.test_recipes import fine_tuning_sets
from tests.dataset.building import build, reshard
from tests.running import environment
from tests.slow.readers import OFFLINE, require

require("datasets")


def evaluate(expression, cwd):
    code = f"import json\nfrom datasets import load_dataset\nprint(json.dumps({expression}))"
    env = environment(OFFLINE | {"HF_HOME": cwd / "cache"})
    done = subprocess.run([sys.executable, "-c", code], cwd=cwd, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_diffusers_examples_load_the_recipes_folder(tmp_path):
    expected = fine_tuning_sets(tmp_path)
    loaded = "load_dataset('imagefolder', data_files={'train': 'diffusers/**'})['train']"
    found = evaluate(f"[(row['text'], row['image'].width) for row in {loaded}]", tmp_path)
    assert found == [[text, width] for text, width in zip(expected, (400, 300, 400), strict=True)]


def test_a_split_set_loads_in_every_format_that_datasets_reads(tmp_path):
    build(tmp_path / "raw")
    formats, options = (
        ["webdataset", "parquet", "files", "imagefolder"],
        {"split": "train=0.7,val=0.3", "where": "key > '00000000'"},
    )
    results = [reshard(tmp_path / "raw", tmp_path / f"as-{name}", output_format=name, **options) for name in formats]
    found = evaluate(f"[sorted(map(len, load_dataset('as-' + name).values())) for name in {formats}]", tmp_path)
    assert found == [sorted(side.samples for side in result.splits.values()) for result in results]
