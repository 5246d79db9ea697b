"""Pictures that a host gives in place of the real ones go, on evidence. Those that merely repeat stay."""

import hashlib
import io
import itertools
import json
import re
import threading
from collections import Counter

import pytest
from PIL import Image, ImageDraw, ImageFont

import img2shards
from img2shards.downloader.worker.stand_ins.impossible_url import impossible_url
from tests.inline import Inline
from tests.running import assert_whole, fingerprints, metadata, picture, run, stamped, write_list
from tests.servers.web import WebServer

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


def when_crowded(places, busy, otherwise):
    """An answer that is `busy` beyond so many requests at once."""
    free = threading.Semaphore(places)

    def answer(request, number):
        if not free.acquire(blocking=False):
            return busy(request)
        request.sleep(0.03)
        free.release()
        return otherwise(request, number)

    return answer


def own_picture(request, number):
    return request.reply(b"", 404) if number is None else request.reply(picture(number))


def test_a_busy_host_may_have_two_stand_ins(server, tmp_path):
    pictures = itertools.cycle([STAND_IN, picture(20_000, (40, 40))])
    answer = when_crowded(3, lambda request: request.reply(next(pictures)), own_picture)
    img2shards.download(site(server, tmp_path, 120, answer), output_folder=tmp_path / "out", **USUAL)
    assert hashes(tmp_path / "out") == own_hashes(120)


def test_a_busy_host_may_redirect_to_a_stand_in_on_another_host(server, tmp_path):
    with WebServer() as other:
        place, turns = other.add("/busy.jpg", STAND_IN), itertools.count()
        answer = when_crowded(
            3, lambda request: request.reply(b"", 302, {"Location": f"{place}?{next(turns)}"}), own_picture
        )
        img2shards.download(site(server, tmp_path, 120, answer), output_folder=tmp_path / "out", **USUAL)
    assert hashes(tmp_path / "out") == own_hashes(120)


def test_a_slow_url_that_always_redirects_to_the_busy_picture_fails_in_the_end(server, tmp_path):
    place = server.add("/busy.jpg", STAND_IN)
    crowded = when_crowded(3, lambda request: request.reply(b"", 302, {"Location": place}), own_picture)

    def answer(request, number):
        if number != 59:
            return crowded(request, number)
        request.sleep(2.1)
        return request.reply(b"", 302, {"Location": place})

    summary = img2shards.download(site(server, tmp_path, 60, answer), output_folder=tmp_path / "out", **USUAL)
    assert (summary.saved, summary.reasons) == (59, {"placeholder": 1})


def test_a_few_images_that_appear_late_are_saved_and_the_missing_ones_stay_missing(server, tmp_path):
    asked, missing, late = Counter(), range(0, 400, 2), (391, 395, 399)

    def answer(request, number):
        asked[number] += 1
        is_absent = number is None or number in missing or (number in late and asked[number] == 1)
        request.reply(STAND_IN if is_absent else picture(number))

    options = USUAL | {"output_folder": tmp_path / "out", "thread_count": 1}
    summary = img2shards.download(site(server, tmp_path, 400, answer), **options)
    assert (summary.saved, summary.reasons) == (200, {"placeholder": 200})


def test_a_host_that_keeps_giving_its_busy_picture_is_given_up_like_any_other(server, tmp_path):
    turns = itertools.count()

    def answer(request, number):
        turn = next(turns)
        return request.reply(STAND_IN) if turn > 60 or turn % 4 == 3 else own_picture(request, number)

    out, options = tmp_path / "out", USUAL | {"outage_patience": 2, "thread_count": 1}
    summary = img2shards.download(site(server, tmp_path, 300, answer), output_folder=out, **options)
    assert set(summary.reasons) == {"rate_limited"}
    assert all(saved in (None, own) for saved, own in zip(hashes(out), own_hashes(300), strict=True))
    assert server.count() < 200


def test_no_row_is_lost_where_the_picture_for_missing_images_also_stands_for_refusals(server, tmp_path):
    """The host refuses nothing until the picture has been found to be that of missing images."""
    asked, missing = Counter(), range(0, 30, 5)

    def answer(request, number):
        asked[number] += 1
        is_refused = number is not None and number >= 100 and asked[number] <= 1 + (number % 10 == 0)
        request.reply(
            STAND_IN if number is None or number in missing or (is_refused and number % 5 == 0) else picture(number)
        )

    options = USUAL | {"thread_count": 1, "output_folder": tmp_path / "out"}
    listed = site(server, tmp_path, 140, answer)
    assert img2shards.download(listed, limit=100, **options).reasons == {"placeholder": len(missing)}
    img2shards.download(listed, **options)
    assert hashes(tmp_path / "out") == [None if n in missing else each for n, each in enumerate(own_hashes(140))]


@pytest.mark.parametrize("spell", [lambda n: f"/{(320, 640)[n % 2]}/{n}.jpg", lambda n: f"/320/{n:032x}.jpg"])
def test_the_picture_for_missing_images_is_found_where_the_host_checks_the_shape_of_a_url(server, tmp_path, spell):
    paths, missing = [spell(number) for number in range(60)], range(0, 60, 3)

    def handle(request):
        if not re.fullmatch(
            r"/(320|640)/(\d+|\w{32})\.jpg" if len(paths[0]) < 20 else r"/320/\w{32}\.jpg", request.path
        ):
            return request.reply(b"", 400)
        number = paths.index(request.path) if request.path in paths else missing[0]
        return request.reply(STAND_IN if number in missing else picture(number))

    server.fallback = handle
    img2shards.download(write_list(tmp_path / "l.tsv", map(server.url, paths)), output_folder=tmp_path / "out", **USUAL)
    assert [row["reason"] for row in metadata(tmp_path / "out")] == [
        "placeholder" if number in missing else None for number in range(60)
    ]


@pytest.mark.parametrize("refusal", [STAND_IN, b"<html>Bad request</html>", b"<html>" + b" " * 5000], ids=len)
def test_a_url_with_html_escapes_is_tried_without_them_after_a_refusal_with_status_200(server, tmp_path, refusal):
    def handle(request):
        number = re.search(r"[?&]id=(\d\d?)$", request.target)
        request.reply(picture(int(number[1])) if number else refusal)

    server.fallback = handle
    urls = [server.url(f"/get?w=640{'&amp;' if number % 3 == 0 else '&'}id={number}") for number in range(30)]
    img2shards.download(write_list(tmp_path / "l.tsv", urls), output_folder=tmp_path / "out", **USUAL)
    assert hashes(tmp_path / "out") == own_hashes(30)


@pytest.mark.parametrize(
    ("format", "options"),
    [("JPEG", {}), ("PNG", {"processes_count": 2}), ("GIF", {}), ("WEBP", {"skip_reencode": True})],
)
def test_a_busy_hosts_stand_in_is_found_although_each_has_its_own_time_stamp(server, tmp_path, format, options):
    turns = itertools.count()
    answer = when_crowded(3, lambda request: request.reply(stamped(10_000, str(next(turns)), format)), own_picture)
    options = USUAL | options | {"output_folder": tmp_path / "out", "number_sample_per_shard": 20}
    img2shards.download(site(server, tmp_path, 120, answer), **options)
    assert hashes(tmp_path / "out") == own_hashes(120)


@pytest.mark.parametrize(
    "options", [{}, {"output_format": "parquet"}, {"output_format": "files"}, {"disable_all_reencoding": True}], ids=str
)
def test_finished_shards_lose_a_stand_in_that_had_another_time_stamp_and_keep_pictures_of_its_size(
    server, tmp_path, options
):
    turns = itertools.count()

    def answer(request, number):
        request.reply(stamped(10_000 if number is None or number % 10 == 3 else number, str(next(turns))))

    listed, out = site(server, tmp_path, 40, answer), tmp_path / "out"
    options = USUAL | options | {"output_folder": out, "number_sample_per_shard": 5}
    assert img2shards.download(listed, limit=10, **options).saved == 10
    before = hashes(out)
    assert img2shards.download(listed, **options).reasons == {"placeholder": 4}
    assert hashes(out)[:10] == [*before[:3], None, *before[4:]]


@pytest.mark.parametrize("output_format", ["webdataset", "parquet"])
def test_a_stand_in_with_time_stamps_is_found_under_each_rows_own_blurred_boxes(server, tmp_path, output_format):
    turns = itertools.count()

    def answer(request, number):
        request.reply(stamped(10_000 if number is None or number % 10 == 3 else number, str(next(turns))))

    site(server, tmp_path, 40, answer)
    rows = [{"url": server.url(f"/photos/{n}.jpg"), "boxes": [[0, 0, 0.2 + n / 80, 0.5]]} for n in range(40)]
    (listed := tmp_path / "list.json").write_text(json.dumps(rows))
    options = USUAL | {"output_folder": tmp_path / "out", "caption_col": None, "bbox_col": "boxes"}
    options |= {"output_format": output_format, "number_sample_per_shard": 5}
    assert img2shards.download(listed, limit=10, **options).saved == 10
    assert img2shards.download(listed, **options).reasons == {"placeholder": 4}


def card(text, format="JPEG", size=(300, 200), headline="", top=170):
    """A drawing with a line of small print."""
    image, buffer = Image.new("RGB", size, "lavender"), io.BytesIO()
    ImageDraw.Draw(image).ellipse((100, 20, 200, 120), "gray")
    ImageDraw.Draw(image).text((5, top), text, "black", ImageFont.load_default(12))
    ImageDraw.Draw(image).text((5, 128), headline, "black", ImageFont.load_default(16))
    image.save(buffer, format)
    return buffer.getvalue()


STAMPS = {
    "drawn on a JPEG": lambda turn: card(f"Request {turn * 7919}"),
    "drawn on a lossy WebP": lambda turn: card(f"Request {turn * 7919}", "WEBP"),
    "drawn on a JPEG that is stored as it comes": lambda turn: card(f"Request {turn * 7919}", size=(256, 256)),
    "in an AVIF's metadata": lambda turn: stamped(10_000, str(turn), "AVIF"),
    "in a TIFF's metadata": lambda turn: stamped(10_000, str(turn), "TIFF"),
    "after a BMP's end": lambda turn: picture(10_000, format="BMP") + b"%d" % turn,
    "drawn at another height each time": lambda turn: card(f"Request {turn * 7919}", top=turn * 71 % 185),
}


@pytest.mark.parametrize("stamp", STAMPS)
def test_a_busy_hosts_stand_in_is_found_wherever_its_stamp_is(server, tmp_path, stamp):
    turns = itertools.count()
    answer = when_crowded(3, lambda request: request.reply(STAMPS[stamp](next(turns))), own_picture)
    options = USUAL | {"output_folder": tmp_path / "out", "number_sample_per_shard": 20, "image_size": 256}
    img2shards.download(site(server, tmp_path, 120, answer), **options)
    assert hashes(tmp_path / "out") == own_hashes(120)


@pytest.mark.parametrize("stamp", list(STAMPS)[::3])
def test_finished_shards_lose_a_picture_for_missing_images_wherever_its_stamp_is(server, tmp_path, stamp):
    turns = itertools.count()

    def answer(request, number):
        request.reply(STAMPS[stamp](next(turns)) if number is None or number % 10 == 3 else picture(number))

    listed, out = site(server, tmp_path, 60, answer), tmp_path / "out"
    options = USUAL | {"output_folder": out, "number_sample_per_shard": 5}
    assert img2shards.download(listed, limit=10, **options).saved == 10
    assert img2shards.download(listed, **options).reasons == {"placeholder": 6}
    assert hashes(out) == [None if n % 10 == 3 else each for n, each in enumerate(own_hashes(60))]


@pytest.mark.parametrize("stands_for", ["missing", "busy"])
def test_a_stand_in_is_found_whose_stamp_moves_on_only_now_and_then(server, tmp_path, stands_for):
    """It does so with each round of tries, as when an inquiry falls into the next second."""
    asked, missing = Counter(), range(0, 120, 4) if stands_for == "missing" else ()

    def stand_in(request):
        asked[request.path] += 1
        request.reply(card(f"Second {max(asked.values()) * 7919}"))

    def answer(request, number):
        return stand_in(request) if missing and (number is None or number in missing) else own_picture(request, number)

    listed = site(server, tmp_path, 120, answer if missing else when_crowded(3, stand_in, answer))
    img2shards.download(listed, output_folder=tmp_path / "out", **USUAL)
    assert hashes(tmp_path / "out") == [None if n in missing else each for n, each in enumerate(own_hashes(120))]


def test_a_slow_stamp_is_waited_for_once_it_has_moved_on_in_the_middle_of_an_inquiry(server, tmp_path):
    asked, missing = Counter(), range(0, 60, 4)

    def answer(request, number):
        if number is not None and number not in missing:
            return request.reply(picture(number))
        asked[request.path] += 1
        most = max(asked.values())
        return request.reply(card(f"Minute {7919 * ((most > 1) + (most > 12))}"))

    summary = img2shards.download(site(server, tmp_path, 60, answer), output_folder=tmp_path / "out", **USUAL)
    assert summary.reasons == {"placeholder": len(missing)}


def test_a_host_is_not_taken_to_be_busy_because_the_stamp_on_its_missing_images_stands_still(server, tmp_path):
    asked = Counter()

    def answer(request, number):
        asked[number] += 1
        stand_in = card(f"Minute {number * 7919 if number is not None and asked[number] == 1 else 555_555}")
        request.reply(stand_in if number is None or number % 4 == 0 else picture(number))

    options = USUAL | {"output_folder": tmp_path / "out", "thread_count": 1}
    img2shards.download(site(server, tmp_path, 60, answer), **options)
    assert "when it is busy" not in (tmp_path / "out/_img2shards/run.log").read_text()


def test_a_stamped_stand_in_is_found_although_the_hosts_real_pictures_all_come_after_it(server, tmp_path):
    turns = itertools.count()

    def answer(request, number):
        request.reply(card(f"Request {next(turns) * 7919}") if number is None or number < 50 else picture(number))

    options = USUAL | {"output_folder": tmp_path / "out", "thread_count": 1}
    assert img2shards.download(site(server, tmp_path, 60, answer), **options).reasons == {"placeholder": 50}


def test_a_picture_that_only_looks_like_a_stamped_stand_in_is_kept(server, tmp_path):
    turns, missing, alike = itertools.count(), range(0, 30, 3), (50, 55)

    def answer(request, number):
        if number is None or number in missing:
            return request.reply(card(f"Request {next(turns) * 7919}"))
        return request.reply(card(f"Product {number}") if number in alike else picture(number))

    listed, options = site(server, tmp_path, 60, answer), USUAL | {"output_folder": tmp_path / "out"}
    assert img2shards.download(listed, limit=30, **options).reasons == {"placeholder": len(missing)}
    assert img2shards.download(listed, **options).reasons == {"placeholder": len(missing)}


def test_alike_pictures_that_a_host_draws_for_any_address_are_kept_since_each_url_keeps_its_own(server, tmp_path):
    def answer(request, number):
        request.reply(picture(number) if number and number % 2 else card(request.path[-10:]))

    assert img2shards.download(site(server, tmp_path, 60, answer), output_folder=tmp_path / "out", **USUAL).saved == 60
    assert server.count() < 60 + 25


def test_real_pictures_are_fetched_once_where_only_impossible_addresses_give_a_picture_of_their_template(
    server, tmp_path
):
    def answer(request, number):
        request.reply(picture(number) if number and number % 2 else card("", headline=headline(number)))

    assert (
        img2shards.download(site(server, tmp_path, 200, answer), output_folder=tmp_path / "out", **USUAL).saved == 200
    )
    assert not (tmp_path / "out/_img2shards/stand_ins.json").exists()


def headline(text):
    return hashlib.sha256(str(text).encode()).hexdigest()[:24]


def test_pictures_of_one_template_are_kept_although_each_has_a_stamp_and_any_address_gives_one(server, tmp_path):
    turns = itertools.count()

    def answer(request, number):
        own = card(f"Request {next(turns) * 7919}", headline=headline(request.path))
        request.reply(picture(number) if number and number % 2 else own)

    assert img2shards.download(site(server, tmp_path, 60, answer), output_folder=tmp_path / "out", **USUAL).saved == 60
    assert not (tmp_path / "out/_img2shards/stand_ins.json").exists()


@pytest.mark.parametrize("stamped_ones", ["stand-in", "real", "stand-in and real"])
@pytest.mark.parametrize("stands_for", ["missing", "busy"])
def test_a_stand_in_is_told_from_the_real_pictures_of_its_template(server, tmp_path, stands_for, stamped_ones):
    turns, given, missing = itertools.count(), set(), range(0, 120, 4) if stands_for == "missing" else ()

    def stand_in(request):
        body = card(f"Request {next(turns) * 7919}" if "stand-in" in stamped_ones else "", headline="Sorry")
        given.add(hashlib.sha256(body).hexdigest())
        request.reply(body)

    def answer(request, number):
        if number is None or number in missing:
            return stand_in(request) if missing else request.reply(b"", 404)
        own = card(f"Request {next(turns) * 7919}" if "real" in stamped_ones else "", headline=headline(number))
        return request.reply(picture(number) if number % 2 else own)

    listed = site(server, tmp_path, 120, answer if missing else when_crowded(3, stand_in, answer))
    summary = img2shards.download(listed, output_folder=tmp_path / "out", **USUAL)
    assert (summary.saved, given.intersection(hashes(tmp_path / "out"))) == (120 - len(missing), set())


@pytest.mark.parametrize(("stands_for", "size"), list(itertools.product(("missing", "busy"), ((300, 200), (300, 210)))))
def test_a_stamped_stand_in_is_found_where_all_real_pictures_look_alike(server, tmp_path, stands_for, size):
    turns, missing = itertools.count(), range(0, 150, 5) if stands_for == "missing" else ()
    own = [None if number in missing else card("", headline=headline(number)) for number in range(150)]

    def stand_in(request):
        request.reply(card(f"Request {next(turns) * 7919}", size=size, headline="Sorry"))

    def answer(request, number):
        if number is None or number in missing:
            return stand_in(request) if missing else request.reply(b"", 404)
        return request.reply(own[number])

    listed = site(server, tmp_path, 150, answer if missing else when_crowded(3, stand_in, answer))
    img2shards.download(listed, output_folder=tmp_path / "out", **USUAL)
    assert hashes(tmp_path / "out") == [each and hashlib.sha256(each).hexdigest() for each in own]


@pytest.mark.parametrize("stands_for", ["missing", "busy"])
def test_a_stamped_stand_in_is_found_where_every_real_picture_changes_with_each_request(server, tmp_path, stands_for):
    turns, given, missing = itertools.count(), set(), range(0, 150, 5) if stands_for == "missing" else ()

    def stand_in(request):
        given.add(hashlib.sha256(body := card(f"Request {next(turns) * 7919}", size=(300, 210))).hexdigest())
        request.reply(body)

    def answer(request, number):
        if number is None or number in missing:
            return stand_in(request) if missing else request.reply(b"", 404)
        return request.reply(card(f"Request {next(turns) * 7919}", headline=headline(number)))

    listed = site(server, tmp_path, 150, answer if missing else when_crowded(3, stand_in, answer))
    summary = img2shards.download(listed, output_folder=tmp_path / "out", **USUAL)
    assert (summary.saved, given.intersection(hashes(tmp_path / "out"))) == (150 - len(missing), set())


def test_no_row_is_lost_where_every_real_picture_differs_from_the_busy_one_only_under_its_stamp(server, tmp_path):
    turns, own = itertools.count(), [card(headline(number)) for number in range(80)]
    answer = when_crowded(
        8,
        lambda request: request.reply(card(f"Request {next(turns) * 7919}")),
        lambda request, number: request.reply(b"", 404) if number is None else request.reply(own[number]),
    )
    img2shards.download(site(server, tmp_path, 80, answer), output_folder=tmp_path / "out", **USUAL)
    assert hashes(tmp_path / "out") == [hashlib.sha256(each).hexdigest() for each in own]


def test_missing_rows_fail_as_such_where_their_picture_is_first_found_to_stand_for_refusals(server, tmp_path):
    missing = range(0, 120, 20)
    answer = when_crowded(
        3,
        lambda request: request.reply(STAND_IN),
        lambda request, number: request.reply(STAND_IN if number is None or number in missing else picture(number)),
    )
    summary = img2shards.download(site(server, tmp_path, 120, answer), output_folder=tmp_path / "out", **USUAL)
    assert summary.reasons == {"placeholder": len(missing)}
    assert hashes(tmp_path / "out") == [None if n in missing else each for n, each in enumerate(own_hashes(120))]


def test_a_busy_hosts_stand_in_costs_no_row_its_expected_hash(server, tmp_path):
    site(server, tmp_path, 120, when_crowded(3, lambda request: request.reply(STAND_IN), own_picture))
    rows = [f"{server.url(f'/photos/{number}.jpg')},{each}" for number, each in enumerate(own_hashes(120))]
    (listed := tmp_path / "list.csv").write_text("\n".join(["url,digest", *rows]))
    options = USUAL | {"output_folder": tmp_path / "out", "caption_col": None, "verify_hash": ["digest", "sha256"]}
    assert img2shards.download(listed, **options).saved == 120


def test_pictures_that_a_host_chooses_from_a_few_alike_ones_by_the_address_are_kept(server, tmp_path):
    def answer(request, number):
        letter = int(hashlib.sha256(request.path.encode()).hexdigest(), 16) % 12
        request.reply(picture(number) if number and number % 2 else card("", headline=headline(letter)[:3]))

    assert (
        img2shards.download(site(server, tmp_path, 200, answer), output_folder=tmp_path / "out", **USUAL).saved == 200
    )
    assert not (tmp_path / "out/_img2shards/stand_ins.json").exists()


def test_a_busy_hosts_stand_in_is_found_where_neighbouring_urls_share_their_picture(server, tmp_path):
    asked = Counter()

    def answer(request, number):
        asked[number] += 1
        is_refused = number is not None and 96 <= number < 176 and asked[number] == 1
        return request.reply(STAND_IN) if is_refused else own_picture(request, number and number // 8)

    img2shards.download(site(server, tmp_path, 200, answer), output_folder=tmp_path / "out", **USUAL)
    assert hashes(tmp_path / "out") == [each for each in own_hashes(25) for _ in range(8)]


@pytest.mark.parametrize("has_stamp", [False, True])
def test_the_picture_for_missing_images_is_found_among_large_ones(server, tmp_path, has_stamp):
    turns = itertools.count()

    def answer(request, number):
        stand_in = card(f"Request {next(turns) * 7919 * has_stamp}")
        request.reply(stand_in if number is None or number % 3 == 0 else picture(number) + bytes(2_000_000))

    summary = img2shards.download(site(server, tmp_path, 18, answer), output_folder=tmp_path / "out", **USUAL)
    assert summary.reasons == {"placeholder": 6}


@pytest.mark.parametrize("has_stamp", [False, True])
def test_the_picture_for_missing_images_is_found_in_each_format_that_urls_ask_for(server, tmp_path, has_stamp):
    paths, turns = [f"/{number}.{('jpeg', 'bmp', 'webp')[number % 3]}" for number in range(90)], itertools.count()

    def handle(request):
        number = paths.index(request.path) if request.path in paths else 0
        stand_in = card(f"Request {next(turns) * 7919 * has_stamp}", request.path.partition(".")[2])
        request.reply(picture(number) if number % 4 else stand_in)

    server.fallback = handle
    img2shards.download(write_list(tmp_path / "l.tsv", map(server.url, paths)), output_folder=tmp_path / "out", **USUAL)
    assert [row["reason"] for row in metadata(tmp_path / "out")] == [
        None if n % 4 else "placeholder" for n in range(90)
    ]


def test_the_picture_for_missing_images_is_found_although_each_impossible_address_first_fails(server, tmp_path):
    def answer(request, number):
        if number is None and server.count(request.path) == 1:
            return request.reply(b"", 500)
        return request.reply(STAND_IN if number is None or number % 5 == 0 else picture(number))

    summary = img2shards.download(site(server, tmp_path, 60, answer), output_folder=tmp_path / "out", **USUAL)
    assert summary.reasons == {"placeholder": 12}


def test_a_repeat_is_named_although_its_bytes_differ_each_time(server, tmp_path):
    listed = site(server, tmp_path, 12, lambda request, number: request.reply(STAND_IN + b"%d" % number))
    [repeat] = img2shards.download(listed, output_folder=tmp_path / "out", **USUAL).repeats
    assert "the same picture for 12 URLs" in repeat


def test_the_dummy_format_names_no_repeat_among_distinct_pictures(server, tmp_path):
    listed = site(server, tmp_path, 12, own_picture)
    assert img2shards.download(listed, output_folder=tmp_path / "out", output_format="dummy", **USUAL).repeats == ()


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


@pytest.mark.parametrize(("elsewhere", "saved"), [(404, 20), (200, 10)])
def test_a_large_picture_is_judged_without_being_fetched_again(server, tmp_path, elsewhere, saved):
    def answer(request, number):
        request.reply(
            picture(number) if number and number % 2 else STAND_IN + bytes(2_000_000),
            elsewhere if number is None else 200,
        )

    summary = img2shards.download(site(server, tmp_path, 20, answer), output_folder=tmp_path / "out", **USUAL)
    assert summary.saved == saved
    assert saved < 20 or {server.count(f"/photos/{number}.jpg") for number in range(0, 20, 2)} == {1}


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
