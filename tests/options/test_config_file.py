import json
import re

import pytest

import img2shards
from img2shards.options.config_file import read_config
from img2shards.options.settings import Settings
from tests.running import run

TEXT = """# A café's job.
url_list = "list.tsv"
image-size = 64
skip_reencode = true
caption_col = "légende"
compute_hash = "None"
max_bandwidth = "3MB"
save_additional_columns = ["a,b", "c"]
header = ["A: 1, 2"]

[storage_options]
timeout = 5
client_kwargs = { endpoint_url = "http://127.0.0.1:1" }
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_holds_every_kind_of_value_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "job.toml").write_text(TEXT, encoding, newline=newline)
    settings = Settings.of(read_config([tmp_path / "job.toml"], "download"))
    assert (settings.images.image_size, settings.images.skip_reencode) == (64, True)
    assert (settings.lists.caption_col, settings.lists.save_additional_columns) == ("légende", ("a,b", "c"))
    assert (settings.fetch.max_bandwidth, settings.fetch.header) == (3_000_000, ("A: 1, 2",))
    assert settings.hashes.compute_hash is None
    assert settings.storage.storage_options == {"timeout": 5, "client_kwargs": {"endpoint_url": "http://127.0.0.1:1"}}


def test_a_file_in_a_doubtful_encoding_is_read_right_or_refused(tmp_path):
    (tmp_path / "job.toml").write_text(TEXT, "cp1252")
    with pytest.raises(img2shards.UsageError, match="Save it as UTF-8"):
        read_config([tmp_path / "job.toml"], "download")
    (tmp_path / "job.toml").write_text('caption_col = "légende"', "cp1252")
    assert read_config([tmp_path / "job.toml"], "download") == {"caption_col": "légende"}


def test_another_command_takes_its_part_of_a_jobs_file(tmp_path):
    (tmp_path / "job.toml").write_text(TEXT, "utf-8")
    assert read_config([tmp_path / "job.toml"], "retry").keys() == {
        "url_list",
        "max_bandwidth",
        "header",
        "storage_options",
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "Cannot read it: No such file"),
        ("resize_mode = no", "It is not TOML: Invalid value (at line 1, column 15)"),
        ("imagesize = 3", "Did you mean image_size?"),
        ("image_size = 'big'", "--image_size must be a whole number of at least 1, not 'big'"),
        ("image_size = 1\nimage-size = 2", "image_size is given twice"),
        ("[download]\nimage_size = 1", "image_size is within [download]"),
        ("[storage_options]\nsecret = 'hunter2'\nimage_size = 1", "image_size is within [storage_options]"),
        ("header = 'hunter2'", "--header must be"),
        ("config = 'other.toml'", "There is no option config"),
        pytest.param("limit = " + "[" * 5000, "nested too deeply", id="nested"),
        pytest.param("#" * 2_000_000, "over 1 MiB", id="large"),
    ],
)
def test_a_bad_file_is_named_and_nothing_is_asked_or_written(tmp_path, server, text, message):
    if text is not None:
        (tmp_path / "job.toml").write_text(text)
    with pytest.raises(img2shards.UsageError, match=f"^--config .*job.toml: .*{re.escape(message)}") as error:
        img2shards.download([server.url("/a.jpg")], output_folder=tmp_path / "out", config=tmp_path / "job.toml")
    assert "hunter2" not in str(error.value)
    assert not server.count()
    assert not (tmp_path / "out").exists()


def test_arguments_beat_the_file_in_python(tmp_path):
    (tmp_path / "job.toml").write_text('url_list = "absent.txt"\ndry_run = true\nlimit = 1\nlog_format = "none"')
    urls = ["http://127.0.0.1/a.jpg"] * 3
    assert img2shards.download(urls, config=tmp_path / "job.toml").rows == 1
    assert img2shards.download(url_list=urls, config=[tmp_path / "job.toml"], limit=2).rows == 2


def test_an_error_comes_in_the_files_log_format(tmp_path):
    (tmp_path / "job.toml").write_text('url_list = "absent.txt"\nlog_format = "json"')
    record = json.loads(run(expect=2, cwd=tmp_path, env={"IMG2SHARDS_CONFIG": "job.toml"}).stderr)
    assert "absent.txt" in record["message"]
