"""The report, as its page reads."""

import base64
import io
import re
from html.parser import HTMLParser

import pytest
from PIL import Image

import img2shards
from img2shards import UsageError
from tests.curate.scenes import COPIES, annotate, download, saved, scene
from tests.dataset.building import FORMATS, build, build_foreign, overwrite_bytes, sample_of
from tests.running import picture, run
from tests.shared_data import SHARED, needs_shared

QUIET = {"log_format": "none", "processes_count": 1}


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.source, self.tags, self.texts = source, [], []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts += filter(None, [data.strip()])

    def __getitem__(self, section):
        return Page(re.search(rf'(?s)<section id="{section}">.*?</section>', self.source)[0])

    def titles(self, tag):
        return [attributes["title"] for name, attributes in self.tags if name == tag and "title" in attributes]

    @property
    def bars(self):
        return {label: int(count) for label, count in (each.rsplit(": ") for each in self.titles("div")) if int(count)}

    @property
    def rows(self):
        return [Page(row).texts for row in re.findall(r"(?s)<tr><td.*?</tr>", self.source)]


@pytest.fixture
def page_of(tmp_path_factory):
    def report(folder, **options):
        output = tmp_path_factory.mktemp("report") / "page.html"
        img2shards.report(folder, output=output, log_format="none", **options)
        return Page(output.read_text())

    return report


@pytest.mark.parametrize(("make", "format"), [*((build, format) for format in FORMATS), (build_foreign, "webdataset")])
def test_the_page_matches_the_folder(tmp_path, page_of, make, format):
    samples = {sample["caption"]: sample["url"] for sample in make(tmp_path, format=format)}
    page = page_of(tmp_path, samples=10)
    assert page["shards"].bars == {"00000": 7, "00002": 12, "00003": 1, "00004": 9}
    assert page["hosts"].rows == [
        ["host0.test", "3", "9.7% of 31 rows, most often http_404"],
        ["host1.test", "2", "66.7% of 3 rows, most often http_404"],
    ]
    assert (page["sizes"].bars, page["ratios"].bars, page["lengths"].bars) == ({"192": 29}, {"3:2": 29}, {"2": 29})
    shown = dict(zip(page["sheet"].titles("p"), page["sheet"].titles("code"), strict=True))
    assert len(shown) == 10
    assert shown.items() <= samples.items()


def test_the_command_writes_one_page_with_the_repeats_and_their_hashes(tmp_path):
    copies = dict.fromkeys(["00000002", "00002000", "00004003"], -1) | dict.fromkeys(["00002005", "00002006"], -2)
    hashes = {sample["key"]: sample["sha256"] for sample in build(tmp_path, copies=copies)}
    run("report", tmp_path)
    page = Page((tmp_path / "report.html").read_text())
    for copies, key in (("3 copies", "00000002"), ("2 copies", "00002005")):
        assert page.texts[page.texts.index(copies) + 1] == hashes[key]
    sources = [attributes["src"] for tag, attributes in page.tags if tag == "img"]
    assert len(sources) == 29 + 2
    for source in sources:
        data = base64.b64decode(source.removeprefix("data:image/jpeg;base64,"), validate=True)
        assert Image.open(io.BytesIO(data)).size == (96, 64)
    assert {"http_404", "host0.test", "85.3%"} <= set(page.texts)
    assert str(tmp_path) not in page.source


def test_captions_and_urls_stay_text(tmp_path, page_of):
    caption = """"><script>document.title=1</script><img src=x onerror='f()'> &amp; </style>"""
    build(tmp_path / "<b>", [2], caption=caption)
    page = page_of(tmp_path / "<b>")
    assert page.texts.count(caption) == 3
    assert {"<b>", "http://host0.test/00000000.jpg"} <= set(page.texts)
    assert not {"script", "a", "link"} & {tag for tag, _ in page.tags}
    assert all(attributes.get("src", "data:").startswith("data:") for _, attributes in page.tags)


def test_the_secrets_that_an_older_folder_stores_are_not_shown(tmp_path, page_of, monkeypatch):
    url = "https://me:hunter2@host.test/a.jpg?X-Amz-Signature=hunter2"
    monkeypatch.setattr(
        "tests.dataset.building.sample_of", lambda shard, row: sample_of(shard, 0) | {"url": url, "key": f"{row:08d}"}
    )
    build_foreign(tmp_path, [2])
    page = page_of(tmp_path)
    assert "hunter2" not in page.source
    assert page.source.count("@host.test/a.jpg") == 6


def test_a_picture_that_was_stored_with_its_exif_is_shown_without_it(tmp_path, page_of):
    (exif := Image.Exif())[315] = "Owner's name"
    download(tmp_path / "raw", {"small": saved(scene(0, (96, 64)), exif=exif)}, disable_all_reencoding=True)
    assert b"Owner's name" in img2shards.open_dataset(tmp_path / "raw")[0]["image"]
    page = page_of(tmp_path / "raw")
    [source] = [attributes["src"] for tag, attributes in page.tags if tag == "img"]
    assert b"Owner" not in base64.b64decode(source.partition(",")[2]) + page.source.encode()


def test_the_seed_chooses_the_samples(tmp_path, page_of):
    build(tmp_path)
    first, again, other = (page_of(tmp_path, samples=5, seed=seed)["sheet"].texts for seed in (1, 1, 2))
    assert first == again != other


def test_where_narrows_the_page_and_may_rank(tmp_path, page_of):
    build(tmp_path)
    page = page_of(tmp_path, where="rank() OVER (ORDER BY key DESC) <= 2 AND width > (SELECT min(height) FROM samples)")
    assert sorted(page["sheet"].titles("p")) == ["caption 00004008 é", "caption 00004009 é"]
    assert page["sizes"].bars == {"192": 2}
    assert "There are none to show." in page_of(tmp_path, where="width < 0").texts
    for where, message in (("widht > 1", "The columns are: caption"), ("width", "not one condition")):
        with pytest.raises(UsageError, match=message):
            page_of(tmp_path, where=where)


def test_a_large_folder_is_counted_in_part_and_the_page_says_so(tmp_path, page_of):
    build(tmp_path, [4] * 12)
    assert "Counted in 15 of the 60 rows." in page_of(tmp_path, max_rows=12).source


def test_damage_is_told_on_the_page_and_the_rest_is_shown(tmp_path, page_of):
    samples = build(tmp_path, [2, 2, 1])
    (tmp_path / "00000.parquet").write_text("cut")
    overwrite_bytes(tmp_path / "00002.tar", samples[4]["image"])
    page = page_of(tmp_path)
    assert sorted(page["sheet"].titles("p")) == ["caption 00001000 é", "caption 00001002 é"]
    assert "00000.parquet is not whole" in page.source
    assert "sample 00002000" in page.source


@pytest.mark.parametrize(("counts", "format"), [([0], "webdataset"), ([3], "dummy"), ([], "webdataset")])
def test_a_folder_without_images_still_gets_a_page(tmp_path, page_of, counts, format):
    build(tmp_path, counts, format)
    page = page_of(tmp_path)
    assert "There are none to show." in page.texts
    assert ("http_404" in page.texts) == bool(counts)


@needs_shared
@pytest.mark.parametrize("format", ["webdataset", "parquet", "files"])
def test_folders_that_img2dataset_wrote_are_reported(page_of, format):
    page = page_of(SHARED / "img2dataset-output" / format)
    [(host, failed, text)] = page["hosts"].rows
    assert (host, failed, "of 30 rows" in text) == ("127.0.0.1", "5", True)
    assert page["sheet"].source.count("<img") == sum(page["sizes"].bars.values()) == 25


def test_the_page_goes_where_it_is_asked_to(tmp_path, store):
    build(folder := tmp_path / "up", [1])
    (tmp_path / "folder").mkdir()
    for output in ("new/page.html", "folder"):
        img2shards.report(folder, output=tmp_path / output)
    img2shards.report(f"store://{folder}", work_dir=tmp_path / "work")
    names = ("new/page.html", "folder/report.html", "up/report.html")
    assert all("caption 00000000" in (tmp_path / name).read_text() for name in names)
    for output, message in (("00000.tar", "name of a shard"), ("new/page.html/below.html", "Cannot write")):
        with pytest.raises(UsageError, match=message):
            img2shards.report(folder, output=tmp_path / output)


def test_a_split_set_shows_its_classes_and_captions(tmp_path, page_of):
    columns = {"kind": ["cat"] * 8 + ["dog"] * 4, "text": ["stock photo"] * 3 + [""] + [f"a b c {n}" for n in range(8)]}
    images = {f"{n}": picture(n) for n in range(12)}
    download(tmp_path / "raw", images, columns, label_col="kind", caption_col="text")
    img2shards.reshard(tmp_path / "raw", tmp_path / "clean", split="train=0.5,val=0.5", **QUIET)
    page = page_of(tmp_path / "clean")
    sql = "SELECT label, count(*)::TEXT, concat(countif(split = 'train'), ' / ', countif(split = 'val')) FROM samples"
    expected = img2shards.query(tmp_path / "clean", f"{sql} GROUP BY 1 ORDER BY 1").table.to_pylist()
    assert page["classes"].rows == [list(row.values()) for row in expected]
    assert (page["captions"].rows, page["lengths"].bars) == ([["stock photo", "3"]], {"0": 1, "2": 3, "4": 8})


def test_the_measures_show_the_groups_and_the_junk_that_reshard_would_remove(tmp_path, page_of):
    images = {"scene 0": saved(scene(0)), "small": COPIES["halved"](scene(0))}
    images |= {"white": saved(Image.new("RGB", (300, 200), "white")), "icon": saved(scene(9, (40, 40)))}
    download(folder := tmp_path / "shards", images | {f"scene {seed}": saved(scene(seed)) for seed in range(1, 4)})
    assert "--step measures" in page_of(folder).source
    annotate(folder)
    page = page_of(folder)
    assert page["groups"].titles("figure") == ["scene 0", "small"]
    assert page["junk"].titles("figure") == ["icon", "white"]
    assert sum(int(title.rpartition(" ")[2]) for title in page["measures"].titles("div")) == 7 * 4
    assert page["measures"].titles("figure")[0] == "white"
    assert {"400×300, kept", "colorfulness"} <= set(page.texts)
    assert "no preview" not in page.texts


def test_a_resharded_set_shows_what_each_rule_dropped_but_not_what_was_named(tmp_path, page_of):
    images = {"large": saved(scene(0)), "small": COPIES["halved"](scene(0)), "icon": saved(scene(9, (40, 40)))}
    download(raw := tmp_path / "raw", images | {"named": saved(scene(1)), "other": saved(scene(2))})
    (tmp_path / "drop.txt").write_text("http://images.test/named")
    rules = {"drop": tmp_path / "drop.txt", "drop_junk": True, "drop_near_duplicates": True}
    img2shards.reshard(raw, clean := tmp_path / "clean", **rules, **QUIET)
    section = page_of(clean)["dropped"]
    assert {"drop: 1 sample", "drop_junk: tiny: 1 sample", "drop_near_duplicates: 1 sample"} <= set(section.texts)
    assert section.titles("figure") == ["icon", "small", "large"]
    sql = "SELECT dropped.url, caption FROM dropped JOIN samples ON kept_key = samples.key"
    assert img2shards.query(clean, sql).table.to_pylist() == [{"url": "http://images.test/small", "caption": "large"}]
    raw.rename(tmp_path / "moved")
    assert "A source of this set cannot be read" in page_of(clean).source
