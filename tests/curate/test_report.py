import base64
import io
from html.parser import HTMLParser

import pytest
from PIL import Image

from img2shards import UsageError
from img2shards.curate.report.counts import RATIO_LABELS, SIDE_LABELS, FailingHost
from img2shards.curate.report.findings import gather
from img2shards.curate.report.page import render
from img2shards.curate.report.saving import save_page
from img2shards.display.terminal import size_text
from img2shards.folder.folder import Folder
from img2shards.folder.inventory import Inventory
from img2shards.options.dataset import ReportOptions
from img2shards.options.job import StorageOptions
from tests.curate.scenes import COPIES, annotate, download, saved, scene
from tests.dataset.building import FORMATS, build, build_foreign, overwrite_bytes
from tests.running import run
from tests.shared_data import SHARED, needs_shared


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)


def findings_of(path, **options):
    return gather(Inventory.open(Folder(path)), ReportOptions(**options), lambda done, total: None)


@pytest.mark.parametrize(("make", "format"), [*((build, format) for format in FORMATS), (build_foreign, "webdataset")])
def test_the_findings_match_the_folder(tmp_path, make, format):
    samples = {sample["key"]: sample for sample in make(tmp_path, format=format)}
    findings = findings_of(tmp_path, samples=10)
    assert list(findings.shard_sizes.values()) == [7, 0, 12, 1, 9]
    hosts = [FailingHost("host0.test", 31, 3, "http_404"), FailingHost("host1.test", 3, 2, "http_404")]
    assert findings.counts.worst_hosts(5) == hosts
    assert findings.counts.sides[SIDE_LABELS.index("192")] == findings.counts.ratios[RATIO_LABELS.index("3:2")] == 29
    assert len({shown.key for shown in findings.samples}) == 10
    for shown in findings.samples:
        assert (shown.caption, shown.url) == (samples[shown.key]["caption"], samples[shown.key]["url"])


def test_the_command_writes_one_page_with_the_repeats_and_their_hashes(tmp_path):
    copies = dict.fromkeys(["00000002", "00002000", "00004003"], -1) | dict.fromkeys(["00002005", "00002006"], -2)
    hashes = {sample["key"]: sample["sha256"] for sample in build(tmp_path, copies=copies)}
    run("report", tmp_path)
    text = (tmp_path / "report.html").read_text()
    page = Page(text)
    for copies, key in (("3 copies", "00000002"), ("2 copies", "00002005")):
        assert page.texts[page.texts.index(copies) + 1] == hashes[key]
    sources = [attributes["src"] for tag, attributes in page.tags if tag == "img"]
    assert len(sources) == 29 + 2
    for source in sources:
        data = base64.b64decode(source.removeprefix("data:image/jpeg;base64,"), validate=True)
        assert Image.open(io.BytesIO(data)).size == (96, 64)
    assert {"http_404", "host0.test", "85.3%"} <= set(page.texts)
    assert str(tmp_path) not in text


def test_captions_and_urls_stay_text(tmp_path):
    caption = """"><script>document.title=1</script><img src=x onerror='f()'> &amp; </style>"""
    build(tmp_path / "<b>", [2], caption=caption)
    page = Page(render(findings_of(tmp_path / "<b>"), size_text))
    assert page.texts.count(caption) == 2
    assert "<b>" in page.texts
    assert "http://host0.test/00000000.jpg" in page.texts
    assert not {"script", "a", "link"} & {tag for tag, _ in page.tags}
    assert all(attributes.get("src", "data:").startswith("data:") for _, attributes in page.tags)


def test_the_seed_chooses_the_samples(tmp_path):
    build(tmp_path)
    first, again, other = (findings_of(tmp_path, samples=5, seed=seed).samples for seed in (1, 1, 2))
    assert first == again != other


def test_a_large_folder_is_counted_in_part_and_the_page_says_so(tmp_path):
    build(tmp_path, [4] * 12)
    assert "Counted in 15 of the 60 rows." in render(findings_of(tmp_path, max_rows=12), size_text)


def test_damage_is_told_on_the_page_and_the_rest_is_shown(tmp_path):
    samples = build(tmp_path, [2, 2, 1])
    (tmp_path / "00000.parquet").write_text("cut")
    overwrite_bytes(tmp_path / "00002.tar", samples[4]["image"])
    findings = findings_of(tmp_path)
    assert sorted(shown.key for shown in findings.samples) == ["00001000", "00001002"]
    text = render(findings, size_text)
    assert "00000.parquet is not whole" in text
    assert "sample 00002000" in text


@pytest.mark.parametrize(("counts", "format"), [([0], "webdataset"), ([3], "dummy"), ([], "webdataset")])
def test_a_folder_without_images_still_gets_a_page(tmp_path, counts, format):
    build(tmp_path, counts, format)
    page = Page(render(findings_of(tmp_path), size_text))
    assert "There are none to show." in page.texts
    assert ("http_404" in page.texts) == bool(counts)


@needs_shared
@pytest.mark.parametrize("format", ["webdataset", "parquet", "files"])
def test_folders_that_img2dataset_wrote_are_reported(format):
    findings = findings_of(SHARED / "img2dataset-output" / format)
    [host] = findings.counts.worst_hosts(5)
    assert (host.name, host.rows, host.failed) == ("127.0.0.1", 30, 5)
    assert sum(shown.jpeg is not None for shown in findings.samples) == sum(findings.counts.sides) == 25


def test_the_page_goes_where_it_is_asked_to(tmp_path, store):
    (tmp_path / "folder").mkdir()
    local, remote = Folder(tmp_path), Folder(f"store://{tmp_path}/up", StorageOptions(work_dir=tmp_path / "work"))
    save_page("a", local, str(tmp_path / "new/page.html"))
    save_page("b", local, str(tmp_path / "folder"))
    save_page("c", remote, None)
    names = ("new/page.html", "folder/report.html", "up/report.html")
    assert [(tmp_path / name).read_text() for name in names] == ["a", "b", "c"]
    for output, message in (("00000.tar", "name of a shard"), ("new/page.html/below.html", "Cannot write")):
        with pytest.raises(UsageError, match=message):
            save_page("d", local, str(tmp_path / output))


def test_the_measures_show_the_groups_and_the_junk_that_reshard_would_remove(tmp_path):
    images = {"small": COPIES["halved"](scene(0)), "white": saved(Image.new("RGB", (300, 200), "white"))}
    images |= {"icon": saved(scene(9, (40, 40)))} | {f"scene {seed}": saved(scene(seed)) for seed in range(4)}
    download(folder := tmp_path / "shards", images)
    assert "--step measures" in render(findings_of(folder), size_text)
    annotate(folder)
    findings = findings_of(folder)

    def captions(part):
        return [findings.thumbnails[example.position].caption for example in part.examples]

    quality = findings.quality
    assert (quality.duplicates, list(map(captions, quality.groups))) == (1, [["scene 0", "small"]])
    assert {junk.name: captions(junk) for junk in quality.junk} == {"tiny": ["icon"], "blank": ["white"], "flat": []}
    assert [sum(spread.counts) for spread in quality.measures] == [7] * 4
    assert [captions(spread)[0] for spread in quality.measures if spread.name == "entropy"] == ["white"]
    page = Page(render(findings, size_text))
    assert {"400×300, kept", "entropy < 0.5", "colorfulness"} <= set(page.texts)
    assert "no preview" not in page.texts
