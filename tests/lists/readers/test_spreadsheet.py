import datetime
import io
import zipfile

import openpyxl
import pytest

from img2shards.errors import ListError
from img2shards.lists.readers import spreadsheet
from tests.lists.reading import A, B, C, opened, read, urls, write


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def with_sheet_changed(path, change):
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(copy := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, change(old.read(name)) if "sheet1" in name else old.read(name))
    return write(path, copy.getvalue())


def test_a_sheet_is_read_below_its_title_with_its_values_as_text(tmp_path):
    rows = [["Our pictures"], [], ["id", "Image URL", "caption", "day"]]
    rows += [[7.0, A, 'a "cat",\nasleep', datetime.date(2024, 1, 2)], [], ["007", B], [0.5, None, "lost"]]
    path = workbook(tmp_path / "list.xlsx", Notes=[["nothing here"]], Photos=rows)
    assert read(path, save_additional_columns="all", caption_col="caption") == [
        ("7", "2024-01-02", 'a "cat",\nasleep', A),
        ("007", "", "", B),
        "line 8 has no URL",
    ]
    assert opened(path).description.startswith('xlsx, sheet "Photos", header on line 3')


def test_a_single_column_is_a_list_of_urls(tmp_path):
    rows = [["https://example.test/w_1,h_2/a.jpg"], [], [f"{B}\n{C}"]]
    assert read(workbook(tmp_path / "list", Sheet=rows)) == [rows[0][0], B, C]


def test_urls_on_several_sheets_need_records_key(tmp_path):
    path = workbook(tmp_path / "list.xlsx", Cats=[[A]], Dogs=[[B]])
    with pytest.raises(ListError, match=r"several sheets: Cats, Dogs.*--records_key Cats"):
        opened(path)
    assert read(path, records_key="Dogs") == [B]
    with pytest.raises(ListError, match='no sheet "Birds"'):
        opened(path, records_key="Birds")


def test_rows_beyond_the_size_that_a_sheet_declares_are_read(tmp_path):
    path = workbook(tmp_path / "list.xlsx", Sheet=[[url] for url in urls(1500)])
    assert read(with_sheet_changed(path, lambda xml: xml.replace(b'ref="A1:A1500"', b'ref="A1"'))) == urls(1500)


def test_a_damaged_sheet_is_refused(tmp_path):
    path = with_sheet_changed(workbook(tmp_path / "list.xlsx", Sheet=[[A], [B]]), lambda xml: xml[:-150])
    with pytest.raises(ListError, match="damaged workbook"):
        opened(path)


@pytest.mark.parametrize("formula", [None, '=IMAGE("{}")', '=_xlfn.IMAGE("{}", "a cat")', '=HYPERLINK("{}","View")'])
def test_hyperlinks_and_image_formulas_give_their_urls_and_a_linked_caption_stays_text(tmp_path, formula):
    book = openpyxl.Workbook()
    (sheet := book.active).append(["caption", "photo"])
    for row, url in enumerate([A, B], 2):
        sheet.cell(row, 1, f"thing {row}").hyperlink = "https://example.test/page"
        sheet.cell(row, 2, formula.format(url) if formula else "View").hyperlink = None if formula else url
    book.save(tmp_path / "list.xlsx")
    assert read(tmp_path / "list.xlsx") == [("thing 2", A), ("thing 3", B)]


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (b'<row r="2000000000"><c><v>1</v></c></row>', "row beyond 1,048,576"),
        (b"<row>" + b"<c/>" * 101 + b"</row>", "empty"),
        (b'<row r="2"><c r="XFD2"><v>1</v></c></row>', "empty"),
    ],
    ids=["a far row", "empty cells", "a far column"],
)
def test_a_sheet_past_a_limit_is_refused(tmp_path, monkeypatch, extra, message):
    monkeypatch.setattr(spreadsheet, "_MOST_EMPTY_CELLS", 100)
    path = workbook(tmp_path / "list.xlsx", Sheet=[[A]])
    with pytest.raises(ListError, match=message):
        opened(with_sheet_changed(path, lambda xml: xml.replace(b"</sheetData>", extra + b"</sheetData>")))
