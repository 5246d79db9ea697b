import pytest

from img2shards.errors import ListError, OptionError
from img2shards.lists.files.text import CELL_LIMIT
from img2shards.options.lists import ListOptions
from tests.lists.reading import A, B, C, opened, read, urls, write

PAIRS = [("a café", A), ("two, dogs", B)]


@pytest.mark.parametrize(
    "content",
    [
        f'url,caption\n{A},a café\n{B},"two, dogs"',
        f"url;caption\r\n{A};a café\r\n{B};two, dogs\r\n",
        f"url|caption\r{A}|a café\r{B}|two, dogs\r",
        f"\ufeff URL \tCaption \n\n{A}\ta café\n  \n {B} \ttwo, dogs\n\n",
        f"sep=;\nurl;caption\n{A};a café\n;\n{B};two, dogs\n",
        f'Our pictures,,\nSource: {C},,\n,,\nurl,caption,\n{A},a café,\n{B},"two, dogs"\n',
        f'Taken from\n{C}\n\nurl,caption\n{A},a café,,\n{B},"two, dogs",\n',
        f'url, note, caption\n{A},, a café\n{B}, x, "two, dogs"\n',
        f'url, caption\n{A}, a café\n{B},"two, dogs"\n',
        f'"url"\t"caption"\n"{A}"\t"a café"\n"{B}"\t"two, dogs"\n',
        f'url\tcaption\n{A}\ta café\n{B}\t"two, dogs"\n',
        f'Export of 2024\nBild;caption\n{A};a café\n{B};"two, dogs"\n',
        f"a café\t{A}\ntwo, dogs\t{B}\n",
    ],
)
@pytest.mark.parametrize("name", ["list.csv", "list.txt", "list"])
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, name, content):
    assert read(write(tmp_path / name, content), caption_col="caption") == PAIRS


def test_a_txt_line_is_one_url_commas_and_all(tmp_path):
    lines = [f"https://example.test/w_{index},h_2;v|x/a.jpg" for index in range(5)]
    path = write(tmp_path / "list.txt", "\r\n\r\n".join(lines))
    assert read(path) == read(path, url_col="anything") == read(path, input_format="txt") == lines
    assert read(write(tmp_path / "list.csv", "\n".join(["image_url", *lines]))) == lines


def test_a_txt_list_keeps_lines_that_are_no_urls_but_not_a_header(tmp_path):
    assert read(write(tmp_path / "one.txt", f"UNLIKELY\n{A}\n")) == ["UNLIKELY", A]
    assert read(write(tmp_path / "note.txt", f"cats, dogs\n{A}?a=1,2\n")) == ["cats, dogs", f"{A}?a=1,2"]
    assert read(write(tmp_path / "two.txt", f"URL\n{A}\n")) == [A]


def test_text_stays_text(tmp_path):
    path = write(tmp_path / "list.csv", f"id,url\n007,{A}\nNA,{A}\n1e5,{A}\n,{A}\n")
    assert [row[0] for row in read(path, save_additional_columns=["id"])] == ["007", "NA", "1e5", ""]


def test_a_malformed_row_is_a_failed_row_with_its_line_number(tmp_path):
    content = f'url,caption\n{A},"one\ntwo"\n\n{B},b,c,d,e\n,lost\n{C}\n{C},last\n'
    assert read(write(tmp_path / "list.csv", content), caption_col="caption") == [
        ("one\ntwo", A),
        "line 5 has 5 fields, expected 2",
        "line 6 has no URL",
        "line 7 has 1 field, expected 2",
        ("last", C),
    ]


def test_a_short_row_is_not_made_to_fit_by_ignoring_its_quotes(tmp_path):
    path = write(tmp_path / "list.csv", f'url,caption,id\n{A},a,1\n{B},"b, c"\n')
    assert read(path) == [("a", A), "line 3 has 2 fields, expected 3"]


RAW_CAPTIONS = ['"opens', "plain", 'closes"', '"Hello" world', '"Wholly quoted"', '12" pizza', '"', '""', '"a ""b""']


@pytest.mark.parametrize("lead", [0, 2500], ids=["in the sample", "past the sample"])
@pytest.mark.parametrize("url_first", [True, False])
def test_quotes_in_a_raw_tsv_swallow_no_row_and_alter_no_caption(tmp_path, lead, url_first):
    captions = ["plain"] * lead + RAW_CAPTIONS
    rows = list(zip(captions, urls(len(captions)), strict=True))
    content = "".join("\t".join(row[::-1] if url_first else row) + "\n" for row in rows)
    assert read(write(tmp_path / "list.tsv", content)) == rows


def test_real_quoting_past_the_sample_of_a_tsv_is_understood(tmp_path):
    content = "".join(f"{url}\tplain\n" for url in urls(2500)) + f'{A}\t"say ""hi"""\n{B}\t"one\ntwo"\n{C}\t"a\tb"\n'
    assert read(write(tmp_path / "list.tsv", content))[2500:] == [('say "hi"', A), ("one\ntwo", B), ("a\tb", C)]


def test_a_stray_quote_in_a_csv_swallows_no_row(tmp_path):
    path = write(tmp_path / "list.csv", f'url,caption\n{A},"opens\n{B},plain\n{C},closes"\n')
    assert read(path, caption_col="caption") == [('"opens', A), ("plain", B), ('closes"', C)]
    assert read(path, caption_col="caption", quoting=True) == [(f"opens\n{B},plain\n{C},closes", A)]


def test_a_quote_left_open_on_every_line_swallows_no_row(tmp_path):
    path = write(tmp_path / "list.csv", "url,caption\n" + "".join(f'{index},"open\n' for index in range(3000)))
    assert read(path, caption_col="caption") == [('"open', str(index)) for index in range(3000)]


def test_without_a_header_the_separator_is_the_one_that_leaves_the_urls_whole(tmp_path):
    path = write(tmp_path / "list.csv", f"{A};a cat, asleep\n{B};a dog, awake\n")
    assert read(path) == [("a cat, asleep", A), ("a dog, awake", B)]


@pytest.mark.parametrize("caption", ['{"a": 1}', "url,title"])
def test_a_first_caption_that_looks_like_json_or_a_header_is_a_caption(tmp_path, caption):
    assert read(write(tmp_path / "list.tsv", f"{caption}\t{A}\n")) == [(caption, A)]


def test_quoting_can_be_forced_either_way(tmp_path):
    path = write(tmp_path / "list.tsv", f'{A}\t"plain"\n')
    assert read(path, quoting=True) == [("plain", A)]
    assert read(path, quoting=False) == read(path) == [('"plain"', A)]


def test_quotes_escaped_as_spark_does_are_understood(tmp_path):
    path = write(tmp_path / "list.csv", f'url,caption\n{A},"a 12\\", \\"hot\\" pizza"\n{B},"C:\\, or so\\"\n')
    assert read(path, caption_col="caption") == [('a 12", "hot" pizza', A), ("C:\\, or so\\", B)]


def test_a_backslash_before_a_doubled_quote_is_no_escape(tmp_path):
    path = write(tmp_path / "list.csv", f'url,caption\n{A},"\\""\nmore"\n{B},"spark\\""\n{C},"c"\n')
    assert read(path, caption_col="caption") == [('\\"\nmore', A), ('spark"', B), ("c", C)]


def test_a_carriage_return_inside_a_caption_ends_no_row(tmp_path):
    assert read(write(tmp_path / "list.tsv", f"{A}\tone\rtwo\n{B}\tb\n")) == [("one\rtwo", A), ("b", B)]


@pytest.mark.parametrize("names", [{}, {"url_col": "url", "caption_col": "caption"}, {"caption_col": "text"}])
def test_without_a_header_the_column_beside_the_url_is_the_caption(tmp_path, names):
    assert read(write(tmp_path / "list.tsv", f"a cat\t{A}\na dog\t{B}\n"), **names) == [("a cat", A), ("a dog", B)]


@pytest.mark.parametrize("first", ["a cat\t", "a cat\texample.test/image?id=1", "a cat on a mat\tUNLIKELY"])
def test_a_bad_first_row_is_not_taken_for_a_header(tmp_path, first):
    rows = read(write(tmp_path / "list.tsv", f"{first}\na dog\t{B}\n"))
    assert (len(rows), rows[1]) == (2, ("a dog", B))


@pytest.mark.parametrize("missing", ["null", "NaN", "None", "\\N"])
def test_a_first_row_with_a_word_for_no_url_is_a_row(tmp_path, missing):
    path = write(tmp_path / "list.tsv", f"a cat\t{missing}\na dog\t{A}\n")
    assert read(path) == [("a cat", missing), ("a dog", A)]


def test_a_first_line_that_could_be_a_header_or_a_row_is_for_the_user_to_settle(tmp_path):
    path = write(tmp_path / "list.tsv", f"Titel\tAdresse\na dog\t{A}\n")
    with pytest.raises(ListError, match=r"Line 1 .* may be a header.*--url_col Adresse.*--columns"):
        opened(path)
    assert read(path, url_col="Adresse") == [A]
    assert read(path, caption_col="Titel") == [("a dog", A)]
    for names in ({"columns": "caption,url"}, {"url_col": "url", "caption_col": "caption"}):
        assert read(path, **names) == [("Titel", "Adresse"), ("a dog", A)]
    assert read(write(tmp_path / "numbered.tsv", f"Nummer\tAdresse\n1\t{A}\n")) == [A]


@pytest.mark.parametrize("header", ["#\tid\turl\tcaption", "# id\turl\tcaption", "#id\turl\tcaption"])
def test_a_header_may_start_with_a_hash(tmp_path, header):
    path = write(tmp_path / "list.txt", f"# Things - https://example.test/page\n{header}\n1\t{A}\ta\n2\t{B}\tb\n")
    assert read(path, save_additional_columns="id") == [("1", "a", A), ("2", "b", B)]


@pytest.mark.parametrize("header", ['"","x"', ",0"], ids=["R", "pandas"])
def test_row_numbers_under_no_name_are_no_captions(tmp_path, header):
    assert read(write(tmp_path / "list.csv", f'{header}\n"1","{A}"\n"2","{B}"\n')) == [A, B]


def test_columns_names_a_file_that_has_no_header(tmp_path):
    path = write(tmp_path / "list.csv", f"7,{A},a cat\n8,{B},a dog\n")
    assert read(path, columns="id,url,caption", save_additional_columns="id") == [("7", "a cat", A), ("8", "a dog", B)]
    assert read(path, caption_col="column_3") == [("a cat", A), ("a dog", B)]
    assert "--columns" in opened(path).notices[0]
    with pytest.raises(ListError, match=r"--columns gives 2 names, but .* has 3 columns"):
        opened(path, columns="id,url")


def test_columns_replaces_a_header_with_two_equal_names(tmp_path):
    path = write(tmp_path / "list.csv", f"url,url\n{A},{B}\n")
    with pytest.raises(ListError, match=r'2 columns named "url".*--columns'):
        opened(path)
    assert read(path, columns="page,url") == [B]


def test_a_header_that_fits_no_row_is_refused(tmp_path):
    with pytest.raises(ListError, match="has 2 fields, but no row has: line 2 has 3"):
        opened(write(tmp_path / "list.csv", "url,caption\n" + f"1,{A},a cat\n" * 3))
    with pytest.raises(ListError, match="has 1 field, but no row has: line 2 has 2"):
        opened(write(tmp_path / "list.tsv", "url\n" + f"{A}\ta cat\n" * 3))


def test_paths_of_images_are_found_like_urls(tmp_path):
    assert read(write(tmp_path / "list.csv", "file,label\ncats/1.JPG,cat\n/data/2.png,dog\n")) == [
        "cats/1.JPG",
        "/data/2.png",
    ]


def test_an_endless_line_is_refused_at_the_start_and_costs_one_row_later(tmp_path):
    endless = "x" * (CELL_LIMIT + 1)
    with pytest.raises(ListError, match=r"Line 2 of .* is longer than 8,000,000 characters"):
        opened(write(tmp_path / "early.txt", f"{A}\n{endless}\n"))
    for name, suffix in (("late.txt", ""), ("late.tsv", "\tcaption")):
        lines = [url + suffix for url in [*urls(8000), endless, A]]
        assert read(write(tmp_path / name, "\n".join(lines)))[8000:] == [
            "line 8001 is longer than 8,000,000 characters",
            ("caption", A) if suffix else A,
        ]


def test_one_line_says_what_was_detected(tmp_path):
    path = write(tmp_path / "list.csv", f"Title\nLink;Text\n{A};a\n".encode("utf-16"))
    assert opened(path, caption_col="text").description == (
        'csv, utf-16, semicolon-separated, quoting on, header on line 2; URLs in "Link", captions in "Text"'
    )


def test_separators_and_encodings_are_checked_as_options():
    assert ListOptions(separator="tab").separator == ListOptions(separator="\\t").separator == "\t"
    for bad in ({"separator": "::"}, {"separator": '"'}, {"encoding": "klingon"}, {"encoding": "base64"}):
        with pytest.raises(OptionError, match=f"--{next(iter(bad))} must be"):
            ListOptions(**bad)
