import json
import math

import numpy as np
import pytest
from PIL import Image

from tests.images.pictures import distance, noise, oriented, pixels, process, rendered, saved

BOX = [0.3, 0.1, 0.5, 0.4]
CHECKERS = Image.fromarray((np.add.outer(np.arange(200) // 4, np.arange(300) // 4) % 2 * 255).astype(np.uint8))


def changed_area(before, after):
    rows, columns = np.nonzero((before != after).any(axis=2))
    return columns.min(), rows.min(), columns.max() + 1, rows.max() + 1


def test_a_box_grows_by_a_tenth_of_its_longer_side_and_nothing_else_changes():
    body = saved(noise((200, 100)), "PNG")
    assert changed_area(rendered(body), rendered(body, [[0.25, 0.25, 0.75, 0.5]])) == (40, 15, 160, 60)


def test_every_box_is_blurred_with_a_sigma_of_a_tenth_of_the_largest():
    edge = np.tile(np.repeat([0, 255], 100).astype(np.uint8), (200, 1))
    result = rendered(saved(Image.fromarray(edge), "PNG"), [[0.4, 0.8, 0.6, 0.9], [0, 0, 0.1, 0.5]])
    gaussian = [127.5 * (1 + math.erf((x + 0.5 - 100) / (10 * math.sqrt(2)))) for x in range(80, 120)]
    assert distance(result[170, 80:120, 0], gaussian) <= 4
    assert distance(result[130, :, 0], edge[0]) == 0


@pytest.mark.parametrize(
    ("mode", "size", "orientation", "expected"),
    [
        ("no", 256, 1, (84, 14, 156, 86)),
        ("no", 256, 6, (114, 84, 186, 156)),
        ("keep_ratio", 100, 1, (42, 7, 78, 43)),
        ("keep_ratio_largest", 150, 3, (72, 57, 108, 93)),
        ("border", 150, 1, (42, 32, 78, 68)),
        ("border", 150, 8, (32, 72, 68, 108)),
        ("center_crop", 100, 1, (17, 7, 53, 43)),
    ],
)
def test_the_blur_lands_on_the_box_in_every_mode_and_orientation(mode, size, orientation, expected):
    body = saved(CHECKERS, exif=oriented(orientation), quality=95)
    before, after = (rendered(body, boxes, resize_mode=mode, image_size=size) for boxes in (None, [BOX]))
    assert distance(changed_area(before, after), expected) <= 3
    left, top, right, bottom = expected
    assert after[top + 3 : bottom - 3, left + 3 : right - 3].std() < 3


def test_the_blur_lands_on_the_box_after_a_reduced_decode():
    body = saved(CHECKERS.resize((1200, 800), Image.Resampling.NEAREST))
    before, after = (rendered(body, boxes, resize_mode="keep_ratio", image_size=100) for boxes in (None, [BOX]))
    assert distance(changed_area(before, after), (42, 7, 78, 43)) <= 3


def test_skip_reencode_does_not_leave_a_box_sharp():
    result = pixels(process(saved(CHECKERS), [BOX], resize_mode="no", skip_reencode=True))
    assert result[20:80, 90:150].std() < 3


def test_boxes_may_be_json_text_and_may_overhang_the_image():
    body, boxes = saved(noise(), "PNG"), [[-0.1, 0.5, 0.25, 1.05], [1.3, 1.3, 1.4, 1.4], [0.9, 0.1, 0.9, 0.1]]
    assert process(body, json.dumps(boxes)) == process(body, boxes) == process(body, boxes[:1]) != process(body)


@pytest.mark.parametrize("cell", [None, "", " ", [], "[]", "null"])
def test_an_empty_cell_means_no_boxes(cell):
    body = saved(noise())
    assert process(body, cell, resize_mode="no", skip_reencode=True).data == body


@pytest.mark.parametrize(
    "cell",
    [
        "face",
        7,
        BOX,
        [BOX[:3]],
        [None],
        [[0, 0, "1", 1]],
        [[0, 0, True, 1]],
        [[0, 0, math.nan, 1]],
        "[[0, 0, Infinity, 1]]",
        [[10, 20, 60, 50]],
        [[0.6, 0, 0.4, 1]],
        {"x": 1},
        pytest.param("[" * 100_000, id="deep"),
    ],
)
def test_unusable_boxes_fail_the_row(cell):
    assert process(saved(noise()), cell).reason == "invalid_boxes"
