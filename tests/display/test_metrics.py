"""--metrics_file, read by Prometheus's own parser."""

import signal

import pytest
from prometheus_client.parser import text_string_to_metric_families

import img2shards
from tests.running import picture, run, serve_pictures, started, wait_until, write_list
from tests.servers.web import stall


def read(path, **wanted):
    """Values by name, and by the word of a label where there is one."""
    values = {}
    for family in text_string_to_metric_families(path.read_text() if path.exists() else ""):
        for sample in family.samples:
            assert wanted.items() <= sample.labels.items()
            words = [word for label, word in sample.labels.items() if label not in ("folder", "rank")]
            values[" ".join([sample.name.removeprefix("img2shards_"), *words])] = sample.value
    return values


def test_the_file_follows_a_run_to_its_stop_and_its_resume_to_the_end(server, tmp_path):
    urls = [*serve_pictures(server, 3), server.url("/gone.jpg"), server.route("/slow.jpg", stall())]
    folder, path = tmp_path / 'a "b"\\\nc', tmp_path / "job-0.prom"
    flags = {"output_folder": folder, "metrics_file": tmp_path / "job-{rank}.prom", "timeout": 200}
    with started(write_list(tmp_path / "list.tsv", urls), **flags) as process:
        wait_until(lambda: read(path).get("done_rows") == 4 and "limited_by slow_replies" in read(path))
        live = read(path, folder=str(folder), rank="0")
        assert (live["running"], live["list_rows"], live["saved_rows"], live["shards"]) == (1, 5, 3, 0)
        assert [live[f"fetched_rows_total {word}"] for word in ("saved", "http_404", "timeout")] == [3, 1, 0]
        assert live["fetched_bytes_total"] == sum(len(picture(number)) for number in range(3))
        assert {"images_per_second", "bytes_per_second"} < live.keys()
        process.send_signal(signal.SIGTERM)
        assert process.wait() == read(path)["exit_code"] == 143

    server.add("/slow.jpg", picture(3))
    run("resume", folder)
    end = read(path)
    assert (end["running"], end["exit_code"], end["saved_rows"], end["failed_rows http_404"]) == (0, 0, 4, 1)
    assert end["stored_bytes"] == img2shards.status(folder).bytes
    assert end["updated_timestamp_seconds"] > live["updated_timestamp_seconds"]

    img2shards.retry(folder, reasons="all", metrics_file=folder / "retry.prom", log_format="none")
    assert read(folder / "retry.prom")["fetched_rows_total http_404"] == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metrics_file": "absent/job.prom"}, "its folder is missing"),
        ({"metrics_file": "list.tsv"}, "would be replaced"),
        ({"metrics_file": "."}, "would be replaced"),
        ({"metrics_file": "s3://bucket/job.prom"}, "it is a URL"),
        ({"metrics_file": "job.prom", "caption_col": "text"}, 'no column "text"'),
    ],
)
def test_bad_input_is_refused_and_nothing_changes(server, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    before = write_list(tmp_path / "list.tsv", [server.url("/a.jpg")]).read_text()
    with pytest.raises(img2shards.UsageError, match=message):
        img2shards.download("list.tsv", **options)
    assert (server.count(), [path.read_text() for path in tmp_path.iterdir()]) == (0, [before])
