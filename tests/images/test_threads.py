import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from img2shards.images import pipeline as pipeline_module
from img2shards.images.pipeline import Pipeline, PixelBudget
from img2shards.options.images import ImageOptions
from tests.images.pictures import SWAPPED, noise, saved


def until(condition):
    while not condition():
        time.sleep(0.001)


def test_threads_that_share_a_pipeline_get_what_one_thread_gets(resizer):
    bodies = [saved(noise((200 + 9 * seed, 150), seed), icc_profile=SWAPPED * (seed % 2)) for seed in range(12)] * 3
    pipeline = Pipeline(ImageOptions(image_size=330), pixel_budget=350_000)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(pipeline.process, bodies)) == [pipeline.process(body) for body in bodies]


def starts_at_once(budget, pixels):
    """Whether another thread gets these pixels without joining the queue."""
    started = threading.Event()

    def work():
        with budget.hold(pixels):
            started.set()

    threading.Thread(target=work, daemon=True).start()
    until(lambda: started.is_set() or budget.waiting)
    return started.is_set()


@pytest.mark.parametrize(("second", "fits"), [(40, True), (41, False)])
def test_images_run_together_while_they_fit_the_budget(second, fits):
    budget = PixelBudget(100)
    with budget.hold(60):
        assert starts_at_once(budget, second) == fits


def test_an_image_over_the_budget_runs_alone_and_is_not_overtaken():
    budget, events = PixelBudget(100), []

    def work(pixels):
        with budget.hold(pixels):
            events.append(("start", pixels))
            events.append(("end", pixels))

    with ThreadPoolExecutor(2) as pool, budget.hold(10):
        for count, pixels in enumerate([500, 1], 1):
            pool.submit(work, pixels)
            until(lambda count=count: budget.waiting == count)
        assert events == []
    assert events == [("start", 500), ("end", 500), ("start", 1), ("end", 1)]


def test_a_failure_gives_its_pixels_back():
    budget = PixelBudget(100)
    with pytest.raises(MemoryError), budget.hold(100):
        raise MemoryError
    assert starts_at_once(budget, 100)


def test_the_pipeline_holds_back_a_second_large_image(monkeypatch):
    release, entered = threading.Event(), []

    def encode(image, _):
        entered.append(image.size)
        release.wait()
        return b""

    monkeypatch.setattr(pipeline_module, "encode", encode)
    pipeline = Pipeline(ImageOptions(image_size=8), pixel_budget=10_000)
    with ThreadPoolExecutor(2) as pool:
        for _ in range(2):
            pool.submit(pipeline.process, saved(noise((96, 64))))
        until(lambda: len(entered) + pipeline._budget.waiting == 2)
        at_once = len(entered)
        release.set()
    assert (at_once, len(entered)) == (1, 2)
