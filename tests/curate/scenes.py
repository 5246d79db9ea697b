"""Pictures with the detail of photos, their altered copies, and folders that were downloaded from them."""

import io
import random

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image, ImageEnhance

import img2shards
from tests.inline import Inline


def scene(seed, size=(400, 300)):
    """Broad shapes, which decide the pHash, under a grain that keeps the picture from being flat."""
    chance = random.Random(seed)
    shapes = Image.frombytes("RGB", (8, 8), chance.randbytes(192)).resize(size, Image.Resampling.BICUBIC)
    grain = Image.frombytes("L", (100, 75), chance.randbytes(7500)).resize(size, Image.Resampling.NEAREST)
    return Image.blend(shapes, grain.convert("RGB"), 0.25)


def saved(image, format="JPEG", **settings):
    image.save(buffer := io.BytesIO(), format, **{"quality": 92} | settings)
    return buffer.getvalue()


COPIES = {
    "halved": lambda image: saved(image.resize((image.width // 2, image.height // 2), Image.Resampling.LANCZOS)),
    "quality 60": lambda image: saved(image, quality=60),
    "png": lambda image: saved(image, "PNG", compress_level=1),
    "webp": lambda image: saved(image, "WEBP", quality=80),
    "brightened": lambda image: saved(ImageEnhance.Brightness(image).enhance(1.1)),
}


def download(folder, images, columns=None, **options):
    """`images` maps each row's caption to its reply. Gives the Inline, whose replies a test may change."""
    inline = Inline({f"http://images.test/{name.replace(' ', '-')}": reply for name, reply in images.items()})
    table = pa.table({"url": list(inline.replies), "caption": list(images)} | (columns or {}))
    pq.write_table(table, url_list := folder.with_suffix(".parquet"))
    options = {"caption_col": "caption", "number_sample_per_shard": 4, "save_additional_columns": "all"} | options
    inline.download(url_list=url_list, output_folder=folder, **options)
    return inline


def rows(folder):
    return img2shards.open_dataset(folder).metadata().to_pylist()


def captions(folder):
    return [sample["caption"] for sample in img2shards.open_dataset(folder)]


def annotate(folder, step="measures", **options):
    return img2shards.annotate(folder, step=step, **{"processes_count": 1, "log_format": "none"} | options)
