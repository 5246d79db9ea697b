import pytest

from tests.lists.reading import A, B, C, opened, read, urls, write


@pytest.mark.parametrize(
    ("name", "gap"), [("a.tsv", "\t"), ("a.txt", "\t"), ("a.csv", ","), ("a.txt", " "), ("a", "  ")]
)
@pytest.mark.parametrize(
    "rows",
    [
        [[A, "12:1", "40:0.9"], [B, "7:1"], [C, "3:1", "9:1", "88:0.8", "90:1"]],
        [["1", A], ["2", B, "x"], ["3", C, "x", "y"]],
        [["red", "cat", A], ["dog", B], ["a", "big", "old", "barn", C]],
        [["shore\\1.jpg", "101", A, "null"], ["shore\\2.jpg", "102", B, "null"], ["shore\\3.jpg", "103", C, "null"]],
    ],
    ids=["labels after", "id before", "words before", "a path before"],
)
def test_a_headerless_list_gives_its_urls_however_many_fields_its_rows_have(tmp_path, name, gap, rows):
    path = write(tmp_path / name, "".join(gap.join(row) + "\r\n" for row in rows))
    assert read(path) == [A, B, C]
    assert "--columns" in opened(path).notices[0]


def test_the_other_fields_of_ragged_rows_can_be_kept_and_none_is_lost(tmp_path):
    path = write(tmp_path / "list.tsv", f"{A}\ta\tb\n{B}\n{C}\tc\td\te\n")
    assert read(path, save_additional_columns="all") == [("a", "b", "", A), ("", "", "", B), ("c", "d", "e", C)]
    assert read(path, columns="url,caption") == [("a\tb", A), ("", B), ("c\td\te", C)]


@pytest.mark.parametrize(
    "content",
    [f"{A} a red cat\n{B}   dog\n", f"a red cat {A}\ndog {B}\n", f'url caption\n{A} "a red cat"\n{B} dog\n'],
)
def test_the_words_beside_a_url_are_its_caption_if_one_is_asked_for(tmp_path, content):
    assert read(write(tmp_path / "list.txt", content), caption_col="caption") == [("a red cat", A), ("dog", B)]


@pytest.mark.parametrize("name", ["list.txt", "list.csv"])
@pytest.mark.parametrize("inside", [" ", ","])
def test_a_separator_within_the_urls_makes_no_table(tmp_path, name, inside):
    lines = [f"https://example.test/my{inside}photo{f'{inside}x' * count}.jpg" for count in (0, 0, 1, 2)]
    assert read(write(tmp_path / name, "\n".join(lines))) == lines


def test_a_late_row_of_another_width_keeps_its_url_but_never_gives_a_cut_one_or_a_cut_caption(tmp_path):
    even = "".join(f"{url},1,2\n" for url in urls(3000))
    path = write(tmp_path / "list.csv", f"{even}{A},1\nhttps://example.test/w_1,h_2/b.jpg,1,2\n{C},1,2,3\n")
    assert read(path)[3000:] == [A, "line 3002 has 4 fields, expected 3", C]
    assert read(path, caption_col="column_3")[-1] == "line 3003 has 4 fields, expected 3"


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("list.txt", [A, f"# {C}", f"#{C}", B]),
        ("list.txt", [f"{A} 1 x", "# no label yet", f"{B} 2 y"]),
        ("list.csv", ["url,id,n", f"{A},1,1", "# checked, twice", f"{B},2,2"]),
        ("list.csv", ["url,id", f"{A},1", "# checked, twice", f"{B},2"]),
        ("list.csv", ["# exported on Monday, twice", f"{A},1", f"{B},2"]),
        ("list.jsonl", ["// exported", f'{{"url": "{A}"}}', f'{{"url": "{B}"}}']),
    ],
)
def test_comments_and_markdown_fences_are_no_rows(tmp_path, name, lines):
    assert read(write(tmp_path / name, "\n".join(["```", *lines, "```\n"])), caption_col="") == [A, B]


def test_a_caption_or_a_path_that_starts_like_a_comment_is_a_row(tmp_path):
    assert read(write(tmp_path / "list.tsv", f"# 1 dad\t{A}\n## 2\t{B}\n")) == [("# 1 dad", A), ("## 2", B)]
    assert read(write(tmp_path / "list.txt", "#1.jpg\n//cdn.test/2.jpg\n")) == ["#1.jpg", "//cdn.test/2.jpg"]


@pytest.mark.parametrize("bare", [0, 1, 50])
def test_labels_after_a_comma_are_no_part_of_the_url_however_few_rows_have_them(tmp_path, bare):
    path = write(tmp_path / "list.csv", "\n".join([f"{A},dog", f"{B},cat,pet", *urls(bare)]))
    assert read(path) == [A, B, *urls(bare)]
    resized = [f"{A}?resize=300,200", B, C]
    assert read(write(path, "\n".join(resized))) == resized


def test_labels_after_a_comma_are_found_in_a_txt_file_too(tmp_path):
    assert read(write(tmp_path / "list.txt", f"{A},dog\n{B},cat,pet\n{C},bird\n")) == [A, B, C]
    assert read(write(tmp_path / "list.txt", f"{A},dog\n{B},cat\n")) == [("dog", A), ("cat", B)]


def test_a_late_row_with_a_second_label_is_read(tmp_path):
    even = "".join(f"{url},dog\n" for url in urls(3000))
    assert read(write(tmp_path / "list.csv", f"{even}{A},cat,pet\n"))[-1] == ("cat,pet", A)


@pytest.mark.parametrize(("name", "gap", "quote"), [("a.tsv", "\t", ""), ("a.tsv", "\t", '"'), ("a.txt", " ", '"')])
def test_r_leaves_the_row_numbers_out_of_the_header(tmp_path, name, gap, quote):
    rows = [["url", "caption"], ["1", A, "a dog"], ["2", B, "a cat"]]
    path = write(tmp_path / name, "".join(gap.join(quote + cell + quote for cell in row) + "\n" for row in rows))
    assert read(path) == [("a dog", A), ("a cat", B)]


def test_the_sizes_in_a_srcset_are_no_part_of_its_urls(tmp_path):
    assert read(write(tmp_path / "list.csv", f'url\n"{A} 1x, {B} 1.5x, {C} 640w"\n')) == [A, B, C]


@pytest.mark.parametrize("first", ["id", "image_id"])
def test_a_separator_at_the_end_of_numbered_rows_shifts_no_name(tmp_path, first):
    assert read(write(tmp_path / "a.csv", f"{first},url,caption\n1,{A},dog,\n2,{B},cat,\n")) == [("dog", A), ("cat", B)]


@pytest.mark.parametrize("path", ["r?src=/{}.jpg,w_100", "r/{}.jpg,qw=300.pagespeed.webp"])
def test_a_url_may_go_on_with_a_comma_after_an_extension(tmp_path, path):
    lines = [f"https://example.test/{path.format(number)}" for number in range(5)]
    assert read(write(tmp_path / "list.txt", "\n".join(lines))) == lines


def test_a_row_whose_caption_starts_like_a_comment_is_counted_without_a_url(tmp_path):
    path = write(tmp_path / "list.csv", f"caption,url\ndog,{A}\n# 5 dad,\ncat,{B}\n")
    assert read(path) == [("dog", A), "line 3 has no URL", ("cat", B)]


def test_a_late_url_with_a_comma_and_no_extension_is_not_cut(tmp_path):
    even = "".join(f"{url},dog\n" for url in urls(3000))
    path = write(tmp_path / "list.csv", f"{even}https://example.test/w_1,h_2/3,a dog\n")
    assert read(path)[-1] == "line 3001 has 3 fields, expected 2"
