"""The dataset card, README.md. Hugging Face `datasets` learns from it which files hold the data, and their types.

Left to guess, it would take the commonest extension for the format, and the types of the first five samples for all.
"""

import hashlib
import json
from contextlib import suppress
from typing import Any

import pyarrow as pa

from img2shards.dataset.read.manifest import Manifest
from img2shards.dataset.schema import common_schema
from img2shards.folder.folder import Folder
from img2shards.formats.parquet import LOCATION_COLUMNS
from img2shards.formats.samples import IMAGE_EXTENSIONS
from img2shards.records import CAPTION, CLASS_INDEX

CARD = "README.md"
_FOOTER = "<!-- Written by img2shards index, which keeps it current until it is edited. {} -->\n"
_FLOATS = {"halffloat": "float16", "float": "float32", "double": "float64"}

Feature = dict[str, Any]


class _NoFeature(Exception):
    """`datasets` has no type for a map, so such a column is left out."""


def _feature(kind: pa.DataType, *, in_json: bool) -> Feature:
    """In a tar's JSON, values have the types that `formats.plain` gives them."""
    types = pa.types
    if isinstance(kind, pa.BaseExtensionType):
        return _feature(kind.storage_type, in_json=in_json)
    if types.is_dictionary(kind):
        return _feature(kind.value_type, in_json=in_json)
    if types.is_struct(kind):
        return {"struct": _features(list(kind), in_json=in_json)}
    if types.is_map(kind):
        raise _NoFeature
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        [(name, inner)] = _feature(kind.value_type, in_json=in_json).items()
        return {"list": {name: inner} if name == "list" else inner}
    if types.is_floating(kind):
        return {"dtype": "float32" if in_json and types.is_float16(kind) else _FLOATS[str(kind)]}
    if types.is_integer(kind) or types.is_boolean(kind) or types.is_null(kind):
        return {"dtype": str(kind)}
    if in_json:
        return {"dtype": "int64" if types.is_duration(kind) else "string"}
    if types.is_date(kind):
        return {"dtype": str(kind).partition("[")[0]}
    return {"dtype": "binary" if types.is_fixed_size_binary(kind) else str(kind)}


def _features(fields: list[pa.Field], *, in_json: bool) -> list[Feature]:
    features = []
    for field in fields:
        with suppress(_NoFeature):
            features.append({"name": field.name} | _feature(field.type, in_json=in_json))
    return features


def _yaml(value: Any, indent: str = "") -> str:
    """Block style down to the scalars, which are JSON and therefore YAML."""
    if isinstance(value, dict) and value:
        return "".join(f"\n{indent}{name}:{_yaml(item, indent + '  ')}" for name, item in value.items())
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return "".join(f"\n{indent}- {_yaml(item, indent + '  ').lstrip()}" for item in value)
    return " " + json.dumps(value, ensure_ascii=False)


def _front_matter(manifest: Manifest) -> dict[str, Any]:
    suffix, extension = manifest.job.format.suffix, manifest.job.setting("encode_format")
    # As many digits as a shard has, so that a list or an archive in the folder is not taken for one.
    stems = ["[0-9]" * length for length in sorted({len(manifest.stem(shard)) for shard in manifest.shards})]
    paths = [stem + (suffix or f"/*.{extension}") for stem in stems]
    config: dict[str, Any] = {"config_name": "default", "data_files": [{"split": "train", "path": paths}]}
    # `datasets` knows a local folder in its cache by its last name and its card, and never looks at the shards.
    config["description"] = f"The shards with the fingerprint {manifest.identity}."
    if suffix == "":
        return {"configs": [config | {"drop_labels": True}]}
    schema = common_schema(manifest, sidecars=False)
    fields = [field for field in schema if field.name not in IMAGE_EXTENSIONS]
    features: list[Feature] = [{"name": extension, "dtype": "image"}]
    if suffix == ".parquet":
        # Failed rows are in these files too, with no image.
        config["filters"] = [["status", "==", "success"]]
        features += _features(fields, in_json=False)
        if len(features) < len(schema):
            config["columns"] = [feature["name"] for feature in features]
    else:
        fields = [field for field in fields if field.name not in LOCATION_COLUMNS]
        texts = ["txt"] * (CAPTION in schema.names) + ["__key__", "__url__"]
        features.append({"name": "json", "struct": _features(fields, in_json=True)})
        features += [{"name": name, "dtype": "string"} for name in texts]
        features += [{"name": "cls", "dtype": "int64"}] * (manifest.job.classes is not None)
    for feature in features if manifest.job.classes else ():
        if feature["name"] == (CLASS_INDEX if suffix == ".parquet" else "cls"):
            feature["dtype"] = {"class_label": {"names": manifest.job.classes}}
    return {"configs": [config], "dataset_info": {"features": features}}


def _with_footer(text: str) -> bytes:
    return (text + _FOOTER.format(hashlib.sha256(text.encode()).hexdigest()[:16])).encode()


def _is_unedited(card: bytes) -> bool:
    return card == _with_footer(card.decode(errors="replace").rpartition(_FOOTER.partition("{")[0])[0])


def remove_card(folder: Folder) -> None:
    """Unless someone has made it their own."""
    if _is_unedited(folder.storage.read(CARD) or b""):
        folder.storage.remove([CARD])


def write_card(manifest: Manifest) -> str:
    """Says what was done."""
    folder, format = manifest.folder, manifest.job.format
    if format.name not in ("webdataset", "parquet", "files"):
        return f"No {CARD}: Hugging Face datasets does not read {format.name}."
    before = folder.storage.read(CARD)
    if before is not None and not _is_unedited(before):
        return f"{CARD} is yours, and was left as it is. For a new dataset card, move it away and run this again."
    card = _with_footer(
        f"---{_yaml(_front_matter(manifest))}\n---\n\n# Image dataset\n\n"
        f"Images in the {format.name} format. `sizes.json` counts the samples of each shard.\n\n"
        '```python\nimport datasets\n\ndataset = datasets.load_dataset("path/to/this/folder", split="train")\n```\n\n'
    )
    if card != before:
        folder.write(CARD, card)
    return f"{CARD}: a dataset card, for Hugging Face datasets."
