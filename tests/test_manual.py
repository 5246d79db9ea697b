"""The manual's commands run as they are printed, and its links lead somewhere."""

import os
import re
import subprocess
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from img2shards.curate.junk import JUNK_RULES
from tests.curate.scenes import COPIES, captions, saved, scene
from tests.running import COMMAND, environment, fingerprints, metadata, picture, run, serve_pictures, write_list

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("dataset_examples/*.md"))]


def commands(page, heading):
    """The first shell block under a heading."""
    return re.search(rf"(?ms)^#+ {heading}\n.*?^```sh\n(.*?)^```", (ROOT / page).read_text())[1]


def shell(script, cwd):
    env = environment({"PATH": f"{Path(COMMAND).parent}:{os.environ['PATH']}"})
    return subprocess.run(["sh", "-ec", script], cwd=cwd, env=env, capture_output=True, text=True, check=False)


def test_three_commands_lead_from_a_raw_list_to_clean_train_and_validation_sets(server, tmp_path):
    wanted = {f"scene {seed}": saved(scene(seed, (160, 120))) for seed in range(150)}
    unwanted = {name: copy(scene(0, (160, 120))) for name, copy in COPIES.items()}
    unwanted |= {"blank": saved(Image.new("RGB", (300, 300))), "banner": saved(scene(900, (468, 60))), "page": b"<p>"}
    rows = [(server.add(f"/{n}", body), name, 0.5) for n, (name, body) in enumerate((wanted | unwanted).items())]
    rows += [(rows[1][0], "the same URL", 0.5), (server.add("/unlike", saved(scene(901))), "unlike", 0.1)]
    pq.write_table(pa.table(list(zip(*rows, strict=True)), ["url", "caption", "similarity"]), tmp_path / "list.parquet")
    script = commands("docs/curating.md", "From a list to a clean set")
    assert len(script.splitlines()) <= 4
    assert (done := shell(script, tmp_path)).returncode == 0, done.stderr
    assert sorted(captions(tmp_path / "clean/train") + captions(tmp_path / "clean/val")) == sorted(wanted)
    assert server.count() == len(wanted | unwanted)


def test_the_junk_rules_in_the_manual_are_those_in_use():
    table = (ROOT / "docs/curating.md").read_text().partition("| Junk | SQL |")[2].partition("\n\n")[0]
    assert dict(re.findall(r"\| (\w+) \| `(.*)` \|", table)) == JUNK_RULES


def test_a_copy_without_images_is_rebuilt_and_names_the_rows_that_have_changed_or_died(server, tmp_path):
    urls = [*serve_pictures(server, 8), server.url("/never.jpg")]
    url_list = write_list(tmp_path / "list.tsv", urls)
    run(url_list, output_folder=tmp_path / "shards", number_sample_per_shard=5, caption_col="caption")
    url_list.unlink()
    server.requests.clear()
    server.add("/5.jpg", picture(99))
    server.add("/6.jpg", b"", 410)
    done = shell(commands("docs/jobs.md", "Sharing a dataset without its images"), tmp_path)
    assert done.returncode == 1, done.stderr
    assert fingerprints(tmp_path / "copy")["00000.tar"] == fingerprints(tmp_path / "shards")["00000.tar"]
    assert "another image for 1 sample: 000010." in done.stdout
    assert "now recorded as failed: 000011 (http_410)." in done.stdout
    assert [row["reason"] for row in metadata(tmp_path / "copy")] == [*[None] * 6, "http_410", None, "http_404"]
    assert "/never.jpg" not in {request.path for request in server.requests}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_within_the_manual_leads_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else []
        assert not anchor or anchor in {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}
