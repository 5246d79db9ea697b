import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import img2shards
from img2shards import api
from img2shards.cli import flags
from img2shards.cli.commands import download as download_module
from img2shards.cli.main import COMMANDS
from img2shards.cli.reference import PAGES, generated
from img2shards.display.terminal import printable
from img2shards.downloader.summary import Summary
from img2shards.machine import usable_cores, usable_memory
from img2shards.options.declare import Group
from img2shards.options.settings import OPTIONS, Settings, with_positional
from tests.running import run


@pytest.fixture
def parse(monkeypatch):
    """The settings that a command line gives, as one flat mapping."""
    seen = []
    monkeypatch.setattr(flags, "keep_arrow_small", lambda: None)
    monkeypatch.setattr(
        api,
        "download",
        lambda *words, **values: seen.append(Settings.of(with_positional(words, values))) or Summary(output_folder=""),
    )

    def values(*words):
        download_module.download.main(list(words), standalone_mode=False)
        groups = [group for group in vars(seen[-1]).values() if isinstance(group, Group)]
        return {name: value for group in groups for name, value in vars(group).items()}

    return values


@pytest.mark.parametrize(
    ("words", "name", "value"),
    [
        (["--image-size", "64"], "image_size", 64),
        (["--image_size=64"], "image_size", 64),
        (["--skip_reencode"], "skip_reencode", True),
        (["--skip_reencode", "True"], "skip_reencode", True),
        (["--skip-reencode", "--limit", "3"], "skip_reencode", True),
        (["--skip_reencode", "list.txt"], "url_list", "list.txt"),
        (["--extract_exif=False"], "extract_exif", False),
        (["--extract_exif", "false"], "extract_exif", False),
        (["--noextract_exif"], "extract_exif", False),
        (["--compute_hash", "None"], "compute_hash", None),
        (["--caption_col", "None"], "caption_col", None),
        (["--caption_col=a-b_c"], "caption_col", "a-b_c"),
        (["--save_additional_columns", '["a b","c"]'], "save_additional_columns", ("a b", "c")),
        (["--save_additional_columns", "[a,b]"], "save_additional_columns", ("a", "b")),
        (["--save_additional_columns", "['a', 'b']"], "save_additional_columns", ("a", "b")),
        (["--disallowed_header_directives", "[]"], "disallowed_header_directives", ()),
        (
            ["--disallowed_header_directives", "None"],
            "disallowed_header_directives",
            OPTIONS["disallowed_header_directives"].default,
        ),
        (["--verify_hash", '["OriginalMD5","md5"]'], "verify_hash", ("OriginalMD5", "md5")),
        (["--max_image_area", "inf"], "max_image_area", float("inf")),
        (["--number_sample_per_shard", "1e4"], "number_sample_per_shard", 10_000),
        (["--max_download_size", "5MB"], "max_download_size", 5_000_000),
        (["--header", "A: 1, 2", "--header", "B: 3"], "header", ("A: 1, 2", "B: 3")),
        (["list.txt", "128", "out"], "output_folder", "out"),
    ],
)
def test_flags_take_every_spelling(parse, words, name, value):
    assert parse(*words)[name] == value


def test_a_flag_beats_its_variable(parse, monkeypatch):
    monkeypatch.setenv("IMG2SHARDS_RETRIES", "7")
    monkeypatch.setenv("IMG2SHARDS_URL_LIST", "other.txt")
    assert parse()["retries"] == 7
    assert parse("--retries", "1")["retries"] == 1
    assert parse("list.txt")["url_list"] == "list.txt"


def test_a_flag_beats_a_variable_and_that_beats_the_files(parse, monkeypatch, tmp_path):
    (tmp_path / "a.toml").write_text('url_list = "a.txt"\nimage_size = 1\nretries = 1\nlimit = 1\ntimeout = 1')
    (tmp_path / "b.toml").write_text("image_size = 2\nretries = 2\nlimit = 2")
    monkeypatch.setenv("IMG2SHARDS_RETRIES", "3")
    monkeypatch.setenv("IMG2SHARDS_IMAGE_SIZE", "3")
    files = ("--config", str(tmp_path / "a.toml"), "--config", str(tmp_path / "b.toml"))
    values = parse(*files, "--image_size", "4")
    assert [values[name] for name in ("url_list", "timeout", "limit", "retries", "image_size")] == ["a.txt", 1, 2, 3, 4]
    assert parse("b.txt", *files)["url_list"] == "b.txt"
    assert parse(*files, "--limit", "None")["limit"] is None


def test_a_secret_is_not_repeated_in_its_error():
    with pytest.raises(img2shards.UsageError) as error:
        img2shards.download("l.txt", storage_options='{"secret": "hunter2"')
    assert "hunter2" not in str(error.value)


def test_a_misspelt_keyword_is_named():
    with pytest.raises(img2shards.UsageError, match="Did you mean image_size"):
        img2shards.download("l.txt", imagesize=3)


def test_the_positional_order_is_img2datasets():
    order = """url_list image_size output_folder processes_count resize_mode resize_only_if_bigger upscale_interpolation
        downscale_interpolation encode_quality encode_format skip_reencode output_format input_format url_col
        caption_col bbox_col thread_count number_sample_per_shard extract_exif save_additional_columns timeout
        enable_wandb wandb_project oom_shard_count compute_hash verify_hash distributor subjob_size retries
        disable_all_reencoding min_image_size max_image_area max_aspect_ratio incremental_mode max_shard_retry
        user_agent_token disallowed_header_directives ignore_ssl_certificate"""
    parameters = inspect.signature(img2shards.download).parameters.values()
    assert [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD] == order.split()


def test_the_whole_help_groups_every_flag_and_shows_examples():
    for text in (run("--help-all").stdout, run("download", "--help_all").stdout):
        assert all(f"--{name} " in text for name in (*OPTIONS, "config"))
        assert all(word in text for word in ("Examples:", "The network:"))
    overview = run("--help").stdout
    assert all(f"\n  {name} " in overview for name in COMMANDS)


def test_the_short_help_fits_a_screen_and_says_where_the_rest_is():
    lines = run("download", "--help", env={"COLUMNS": 80}).stdout.splitlines()
    assert len(lines) <= 24
    assert max(map(len, lines)) <= 80
    shown = [line.split()[0] for line in lines if line.startswith("  --")]
    assert {"--output_folder", "--image_size", "--caption_col", "--config"} < set(shown)
    assert lines[-1].split() == ["--help-all", "Show", str(len(OPTIONS) + 2 - len(shown)), "more."]
    text = run("retry", "--help").stdout
    assert "--reasons" in text
    assert "--dns_servers" not in text


@pytest.mark.parametrize("words", [(), ("download",), ("verify",), ("--url_list", "urls.txt")])
def test_help_may_follow_a_double_dash_as_in_img2dataset(words):
    assert run(*words, "--", "--help").stdout == run(*words, "--help").stdout != ""


@pytest.mark.parametrize(("word", "guess"), [("verfy", " Did you mean img2shards verify?"), ("make-tars", "")])
def test_an_unknown_command_is_called_one(word, guess):
    result = run(word, "shards", expect=2)
    assert result.stderr == f"Error: There is no command or file {word}.{guess} See img2shards --help.\n"


@pytest.mark.parametrize(
    "call",
    [
        "from img2shards import main; main()",
        "from img2shards.main import main; main()",
        "import img2shards; img2shards.main(); assert img2shards.main.download is img2shards.download",
    ],
)
def test_main_runs_the_command_line_and_leaves_its_caller_as_it_was(call):
    program = f"{call}; import signal; print(signal.getsignal(signal.SIGTERM) is signal.SIG_DFL)"
    good, bad = (
        subprocess.run([sys.executable, "-c", program, word], capture_output=True, text=True, check=False)
        for word in ("--version", "--no_such_flag")
    )
    assert (good.returncode, good.stdout) == (0, f"img2shards {img2shards.__version__}\nTrue\n")
    assert (bad.returncode, bad.stdout) == (2, "")


def test_help_imports_nothing_heavy():
    program = "import sys, img2shards.cli.main as m; m._overview(); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert not {"pyarrow", "aiohttp", "PIL", "fsspec", "tqdm", "asyncio"} & set(modules)


@pytest.mark.parametrize("name", PAGES)
def test_the_generated_reference_is_current(name):
    page = Path(__file__).parents[2] / "docs" / name
    assert page.read_text() == generated(page), "run: make docs"


def test_control_characters_never_reach_the_terminal():
    assert printable("a\x1b[2J\x9b\r\u202eé\n") == "a\\x1b[2J\\x9b\\r\\u202eé\n"


@pytest.mark.parametrize(
    ("files", "membership", "cores"),
    [
        ({"cpu.max": "250000 100000"}, "0::/", 3),
        ({"cpu.max": "max 100000"}, "0::/", 64),
        ({"pod/cpu.max": "400000 100000", "pod/job/cpu.max": "max 100000"}, "0::/pod/job", 4),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, "3:cpu,cpuacct:/docker/abc", 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, "3:cpu,cpuacct:/", 64),
    ],
)
def test_the_default_process_count_follows_the_cpu_quota(tmp_path, monkeypatch, files, membership, cores):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(64), raising=False)
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path, tmp_path / "membership") == cores


@pytest.mark.parametrize(
    ("membership", "file"), [("0::/jobs/one", "jobs/memory.max"), ("4:memory:/one", "memory/one/memory.limit_in_bytes")]
)
def test_the_memory_is_that_of_the_tightest_control_group(tmp_path, membership, file):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text("300000000\n")
    (tmp_path / "memory.max").write_text("max\n")
    (tmp_path / "membership").write_text(membership)
    assert usable_memory(tmp_path, tmp_path / "membership") == 300_000_000
