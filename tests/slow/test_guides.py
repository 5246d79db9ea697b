"""The tutorial, the guides and troubleshooting are followed to the letter, on the files that they assume."""

import re
import shlex

import pyarrow as pa
import pyarrow.parquet as pq

import img2shards
from img2shards.images.drawing import draw
from tests.manual import ROOT, follow, steps, take
from tests.running import metadata, picture, run, serve_pictures, started, wait_until, write_list
from tests.slow.readers import OFFLINE, require
from tests.slow.s3_server import KEY, SECRET, VARIABLES, s3_server

require("torch", "datasets", "moto")


def guide(name, folder, env=None):
    return follow(f"docs/guides/{name}.md", folder, OFFLINE | {"HF_HOME": folder / "cache"} | (env or {}))


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def column(folder, name, table="samples"):
    return img2shards.query(folder, f"SELECT {name} FROM {table} ORDER BY 1").table[0].to_pylist()


def test_every_guide_has_a_test():
    for page in ROOT.glob("docs/guides/*.md"):
        assert f"test_the_{page.stem.replace('-', '_')}_guide" in globals()


def test_the_tutorial(tmp_path):
    (_, serve, shown), *rest = steps("docs/tutorial.md")
    with started(*shlex.split(serve)[1:], popen={"cwd": tmp_path}) as server:
        assert [server.stdout.readline().strip()] == shown
        printed = [take(step, tmp_path) for step in rest]
        assert printed[-1] in (ROOT / "docs/tutorial.md").read_text()
        server.terminate()
        wait_until(lambda: server.poll() is not None)
    assert server.returncode == 0
    assert not (tmp_path / "demo.tsv").exists()


def test_the_clip_guide(server, tmp_path):
    urls = [server.add(f"/{n}.jpg", draw(n, (400, 300))[0]) for n in range(120)]
    rows = {
        "url": urls,
        "caption": [f"scene {n}" for n in range(120)],
        "similarity": [n / 200 + 0.185 for n in range(120)],
    }
    pq.write_table(pa.concat_tables([pa.table(rows)] * 2), tmp_path / "list.parquet")
    write(tmp_path / "benchmark/1.jpg", draw(50, (400, 300))[0])
    assert "images of (3, 224, 224)" in guide("clip", tmp_path)
    assert column(tmp_path / "clip", "caption") == sorted(f"scene {n}" for n in range(20, 120) if n != 50)
    assert 28 <= len(column(tmp_path / "best", "key")) <= 32


def test_the_fine_tuning_guide(tmp_path):
    for n, size in enumerate([(800, 560)] * 2 + [(560, 800)] * 2 + [(300, 200)]):
        write(tmp_path / f"photos/{n}.jpg", draw(n, size)[0])
        write(tmp_path / f"photos/{n}.txt", b"a view %d\n" % n)
    printed = guide("fine-tuning", tmp_path)
    assert "[(1216, 832), (1216, 832)]" in printed
    captions = sorted(path.read_text() for path in tmp_path.glob("kohya/00000/*.txt"))
    assert captions == [f"sks, a view {n}" for n in range(4)]
    assert (tmp_path / "diffusers/metadata.jsonl").read_text().count('"text": "sks, a view') == 4


def test_the_classifier_guide(tmp_path):
    for n, folder in enumerate(["train/cat"] * 4 + ["train/dog"] * 4 + ["val/cat", "val/dog"] * 2):
        write(tmp_path / f"pets/{folder}/{n}.jpg", draw(n, (320, 240))[0])
    write(tmp_path / "pets/val/cat/leak.jpg", draw(0, (320, 240))[0])
    printed = guide("classifier", tmp_path)
    assert re.search(r"Trained on .'cat', 'dog'", printed)
    assert re.findall(r"num_rows: (\d+)", printed) == ["8", "4"]


def test_the_cluster_guide(server, tmp_path, monkeypatch):
    for name, value in VARIABLES.items():
        monkeypatch.setenv(name, value)
    urls = serve_pictures(server, 12)
    with s3_server(tmp_path) as s3:
        s3.client.create_bucket(Bucket="bucket")
        for part in range(3):
            pq.write_table(pa.table({"url": urls[part::3]}), tmp_path / "part")
            s3.client.put_object(Bucket="bucket", Key=f"lists/{part}.parquet", Body=(tmp_path / "part").read_bytes())
        keys = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET, "AWS_ENDPOINT_URL": s3.endpoint}
        assert "12 of 12 rows" in guide("cluster", tmp_path, keys)


def test_the_img2dataset_guide(server, tmp_path):
    write_list(tmp_path / "cc3m.tsv", serve_pictures(server, 3))
    assert "3 images were saved." in guide("img2dataset", tmp_path)
    assert len(metadata(tmp_path / "cc3m")) == len(list(tmp_path.glob("images/00000/*.jpg"))) == 3


def test_the_sharing_guide(server, tmp_path):
    urls = serve_pictures(server, 10)
    run(write_list(tmp_path / "list.tsv", urls), output_folder=tmp_path / "raw")
    run("reshard", tmp_path / "raw", tmp_path / "clean", split="train=0.6,val=0.4")
    (tmp_path / "requests.txt").write_text(f"{urls[3]}\n")
    guide("sharing", tmp_path)
    assert column(tmp_path / "again", "url") == urls
    shared = [url for path in tmp_path.glob("shared/*.parquet") for url in pq.read_table(path)["url"].to_pylist()]
    assert sorted(shared) == column(tmp_path / "clean", "url") == column(tmp_path / "raw", "url") == urls[:3] + urls[4:]


def test_the_commands_for_troubleshooting(server, tmp_path):
    urls = [server.url("/gone.jpg"), *(server.add(f"/{n}.jpg", picture(n)) for n in range(32))]
    run(write_list(tmp_path / "LIST", urls), output_folder=tmp_path / "FOLDER")
    commands = re.findall(r"(?m)^    (img2shards .*)", (ROOT / "docs/troubleshooting.md").read_text())
    printed = "".join(take(("sh", command, []), tmp_path) for command in commands)
    assert re.search(r"http_404 +127\.0\.0\.1\S* +1 ", printed)
    assert img2shards.status(tmp_path / "even").shards == 32
