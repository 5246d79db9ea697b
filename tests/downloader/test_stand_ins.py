"""Pictures that a host gives in place of the real ones go, on evidence. Those that merely repeat stay."""

import hashlib
import itertools
import re
import threading

import pytest

import img2shards
from img2shards.downloader.worker.stand_ins import impossible_url
from tests.inline import Inline
from tests.running import assert_whole, fingerprints, metadata, picture, run, write_list

STAND_IN = picture(10_000, (40, 40))
USUAL = {"image_size": 32, "processes_count": 1, "log_format": "none", "caption_col": "caption"}


def site(server, tmp_path, rows, answer):
    """`answer` gets each request and its row's number, which is None for any other address."""

    def handle(request):
        number = re.fullmatch(r"/photos/(\d+)\.jpg", request.path)
        answer(request, int(number[1]) if number and int(number[1]) < rows else None)

    server.fallback = handle
    return write_list(tmp_path / "list.tsv", [server.url(f"/photos/{number}.jpg") for number in range(rows)])


def hashes(folder):
    return [row["sha256"] for row in metadata(folder)]


def own_hashes(rows):
    return [hashlib.sha256(picture(number)).hexdigest() for number in range(rows)]


@pytest.mark.parametrize(("processes", "shard_size", "least"), [(1, 1000, 0), (2, 20, 0), (1, 20, 50)])
def test_a_busy_hosts_stand_in_is_replaced_by_each_rows_own_picture(server, tmp_path, processes, shard_size, least):
    places = threading.Semaphore(3)

    def answer(request, number):
        if not places.acquire(blocking=False):
            return request.reply(STAND_IN)
        request.sleep(0.03)
        places.release()
        return request.reply(b"", 404) if number is None else request.reply(picture(number))

    options = USUAL | {"processes_count": processes, "number_sample_per_shard": shard_size, "min_image_size": least}
    summary = img2shards.download(site(server, tmp_path, 120, answer), output_folder=tmp_path / "out", **options)
    assert hashes(tmp_path / "out") == own_hashes(120)
    assert (summary.rows, summary.saved, summary.repeats) == (120, 120, ())


@pytest.mark.parametrize(
    ("missing", "redirects", "options"),
    [
        (range(0, 60, 2), False, {}),
        ((7, 41), True, {}),
        ((1, 28, 59), False, {"number_sample_per_shard": 5, "compute_hash": None, "thread_count": 1}),
    ],
)
def test_rows_that_get_the_picture_for_missing_images_fail(server, tmp_path, missing, redirects, options):
    stand_in = server.add("/gone.jpg", STAND_IN)

    def answer(request, number):
        if number is not None and number not in missing:
            return request.reply(picture(number))
        return request.reply(b"", 302, {"Location": stand_in}) if redirects else request.reply(STAND_IN)

    out = tmp_path / "out"
    summary = img2shards.download(site(server, tmp_path, 60, answer), output_folder=out, **USUAL | options)
    assert [row["reason"] for row in metadata(out)] == ["placeholder" if n in missing else None for n in range(60)]
    assert (summary.rows, summary.reasons, summary.complete) == (60, {"placeholder": len(missing)}, True)
    assert_whole(out)


def test_a_host_may_have_one_stand_in_for_refusals_and_another_for_missing_images(server, tmp_path):
    turns, missing = itertools.count(1), range(0, 90, 6)

    def answer(request, number):
        own = picture(20_000 if number is None or number in missing else number)
        request.reply(STAND_IN if next(turns) % 4 == 0 else own)

    summary = img2shards.download(site(server, tmp_path, 90, answer), output_folder=tmp_path / "out", **USUAL)
    assert summary.reasons == {"placeholder": len(missing)}
    assert hashes(tmp_path / "out") == [None if n in missing else each for n, each in enumerate(own_hashes(90))]


def test_shards_of_an_earlier_run_are_corrected_too(server, tmp_path):
    def answer(request, number):
        request.reply(STAND_IN if number is None or number % 10 == 3 else picture(number))

    listed, out = site(server, tmp_path, 40, answer), tmp_path / "out"
    options = USUAL | {"output_folder": out, "number_sample_per_shard": 5}
    assert img2shards.download(listed, limit=10, **options).saved == 10
    untouched = fingerprints(out)["00001.tar"]
    summary = img2shards.download(listed, **options)
    assert (summary.rows, summary.shards, summary.reasons) == (40, 8, {"placeholder": 4})
    assert (metadata(out)[3]["reason"], fingerprints(out)["00001.tar"]) == ("placeholder", untouched)
    assert img2shards.verify(out, log_format="none").ok


@pytest.mark.parametrize("elsewhere", ["404", "another picture", "by remainder"])
def test_a_picture_that_merely_repeats_is_kept_and_named(server, tmp_path, elsewhere):
    def answer(request, number):
        if number is None and elsewhere == "by remainder":
            number = 1 + 2 * int(re.findall(r"\d+", request.path)[0])
        if number is not None:
            return request.reply(picture(number if number % 2 else 0))
        return request.reply(STAND_IN, 404 if elsewhere == "404" else 200)

    out = tmp_path / "out"
    summary = img2shards.download(site(server, tmp_path, 60, answer), output_folder=out, **USUAL)
    assert (summary.saved, len(summary.repeats)) == (60, 1)
    assert f"127.0.0.1:{server.port} gave the same picture for 30 URLs. Look at sample 000000000" in summary.repeats[0]
    assert server.count() < 60 + 25


def test_a_host_whose_pictures_all_repeat_is_not_asked_about_each(server, tmp_path):
    def answer(request, number):
        return request.reply(b"", 404) if number is None else request.reply(picture(number % 10))

    assert img2shards.download(site(server, tmp_path, 40, answer), output_folder=tmp_path / "out", **USUAL).saved == 40
    assert server.count() <= 40 + 2 * 9  # An inquiry that finds nothing takes at most nine requests.


def test_an_impossible_address_that_is_forbidden_is_asked_for_once(server, tmp_path):
    impossible = []

    def answer(request, number):
        if number is not None:
            return request.reply(picture(number if number % 2 else 0))
        impossible.append(request.path)
        return request.reply(b"", 403)

    assert img2shards.download(site(server, tmp_path, 60, answer), output_folder=tmp_path / "out", **USUAL).saved == 60
    assert len(impossible) == len(set(impossible)) > 0


def test_the_summary_and_status_name_a_repeat(server, tmp_path):
    listed = site(server, tmp_path, 12, lambda request, number: request.reply(STAND_IN))
    assert "the same picture for 12 URLs" in run(listed, output_folder=tmp_path / "out", number_sample_per_shard=4).text
    assert "the same picture for 12 URLs" in run("status", tmp_path / "out").text
    assert server.count() == 12


def test_a_host_whose_urls_give_any_picture_loses_no_row(server, tmp_path):
    turns = itertools.count()
    listed = site(server, tmp_path, 60, lambda request, number: request.reply(picture(next(turns) % 23)))
    assert img2shards.download(listed, output_folder=tmp_path / "out", **USUAL).saved == 60
    assert not (tmp_path / "out/_img2shards/stand_ins.json").exists()


def test_one_picture_on_many_hosts_is_no_repeat(tmp_path):
    urls = [f"http://127.0.0.{number}/a.jpg" for number in range(1, 9)]
    summary = Inline(dict.fromkeys(urls, STAND_IN)).download(url_list=urls, output_folder=tmp_path, image_size=32)
    assert (summary.saved, summary.repeats) == (8, ())


@pytest.mark.parametrize(
    ("url", "others", "shape"),
    [
        ("http://h/img/17.png", ["http://h/img/18.jpg"], r"http://h/img/\d{17}\.png"),
        ("http://h/17/thumb.jpg", ["http://h/18/thumb.jpg"], r"http://h/\d{17}/thumb\.jpg"),
        ("http://h/1.jpg?v=2", ["http://h/2.jpg?v=1"], r"http://h/\d{17}\.jpg\?v=\d{17}"),
        ("http://u:p@h1/get.php?id=ab", ["http://h2/get.php?id=cd"], r"http://u:p@h1/get\.php\?id=[a-f]{17}"),
        ("http://h/a.jpg", ["http://h/a.png"], "None"),
    ],
)
def test_an_impossible_address_stays_on_its_host_and_keeps_nothing_that_names_the_picture(url, others, shape):
    assert re.fullmatch(shape, str(impossible_url(url, others)))
