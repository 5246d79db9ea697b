"""Public lists, read as they were published. Their URLs are never requested."""

import csv
import json

import pyarrow.parquet as pq
import pytest

from tests.lists.reading import opened, read, rows_of
from tests.shared_data import SHARED, needs_shared

pytestmark = needs_shared
PUBLISHED = SHARED / "lists" / "published"
SPECTRUM = SHARED / "lists" / "csv-spectrum"


@pytest.mark.parametrize("name", ["cc3m_validation.tsv", "cc3m_train_head.tsv", "cc12m_head.tsv"])
@pytest.mark.parametrize("settings", [{}, {"input_format": "tsv", "url_col": "url", "caption_col": "caption"}])
def test_conceptual_captions_need_no_header(name, settings):
    rows = [tuple(line.split("\t")) for line in (PUBLISHED / name).read_text("utf-8").splitlines()]
    assert read(PUBLISHED / name, **settings) == [row[::-1] if name.startswith("cc12m") else row for row in rows]


@pytest.mark.parametrize(
    ("name", "separator", "columns"),
    [
        ("wit_head.tsv", "\t", ("context_page_description", "caption_reference_description", "image_url")),
        ("openimages_rows.csv", ",", ("ImageID", "Title", "OriginalURL")),
    ],
)
def test_wit_and_open_images_read_as_the_csv_module_reads_them(name, separator, columns):
    with open(PUBLISHED / name, newline="", encoding="utf-8") as file:
        expected = [tuple(row[column] for column in columns) for row in csv.DictReader(file, delimiter=separator)]
    extra, caption, url = columns
    assert read(PUBLISHED / name, url_col=url, caption_col=caption, save_additional_columns=[extra]) == expected


def test_sbu_is_parallel_arrays():
    document = json.loads((PUBLISHED / "sbu_head.json").read_bytes())
    expected = list(zip(document["captions"], document["image_urls"], strict=True))
    assert read(PUBLISHED / "sbu_head.json", caption_col="captions") == expected


def test_a_laion_list_is_read_with_its_upper_case_names():
    path = PUBLISHED / "laion_style_10000.parquet"
    expected = [(row["TEXT"], row["URL"].strip()) for row in pq.read_table(path).to_pylist()]
    assert read(path, url_col="url", caption_col="text") == expected


@pytest.mark.parametrize("name", sorted(path.stem for path in SPECTRUM.glob("csvs/*.csv")))
def test_csv_spectrum_gives_its_expected_rows(name):
    expected = json.loads((SPECTRUM / "json" / f"{name}.json").read_bytes())
    names = list(expected[0])
    rows = rows_of(opened(SPECTRUM / "csvs" / f"{name}.csv", url_col=names[0], save_additional_columns=names))
    assert [dict(zip(names, row.values(), strict=False)) for row in rows] == expected
