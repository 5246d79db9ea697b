"""The dataset card, README.md. Hugging Face `datasets` learns from it which files hold the data, and their types.

Left to guess, it would take the commonest extension for the format, and the types of the first five samples for all.
"""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import pyarrow as pa

from img2shards.dataset.read.manifest import Manifest
from img2shards.dataset.schema import common_schema, merged_schema, open_splits
from img2shards.folder.folder import Folder
from img2shards.formats.parquet import LOCATION_COLUMNS
from img2shards.formats.samples import IMAGE_EXTENSIONS
from img2shards.records import CAPTION, CLASS_INDEX
from img2shards.storage.disk import storage_errors
from img2shards.storage.local import atomic_write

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


def default_config(paths: Mapping[str | None, list[str]]) -> dict[str, Any]:
    """Name the files of each split. `datasets` allows no hyphen in a split's name."""
    files = [{"split": (name or "train").replace("-", "_"), "path": each} for name, each in paths.items()]
    return {"config_name": "default", "data_files": files}


def _shard_paths(split: str | None, manifest: Manifest) -> list[str]:
    # As many digits as a shard has, so that a list or an archive in the folder is not taken for one.
    stems = ["[0-9]" * length for length in sorted({len(manifest.stem(shard)) for shard in manifest.shards})]
    ending = manifest.job.format.suffix or f"/*.{manifest.job.setting('encode_format')}"
    return [f"{split}/{stem}{ending}" if split else stem + ending for stem in stems]


def _front_matter(manifests: Mapping[str | None, Manifest]) -> dict[str, Any]:
    manifest = next(iter(manifests.values()))
    suffix, extension = manifest.job.format.suffix, manifest.job.setting("encode_format")
    config = default_config({name: _shard_paths(name, each) for name, each in manifests.items()})
    # `datasets` knows a local folder in its cache by its last name and its card, and never looks at the shards.
    config["description"] = f"The shards with the fingerprint {' '.join(each.identity for each in manifests.values())}."
    if suffix == "":
        return {"configs": [config | {"drop_labels": True}]}
    schema = merged_schema(common_schema(each, sidecars=False) for each in manifests.values())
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


def put_card(folder: Folder, front_matter: dict[str, Any], text: str) -> bool:
    """Write a card, unless the folder has a README.md of somebody's own. Says whether the card is there now."""
    before, card = folder.storage.read(CARD), _with_footer(f"---{_yaml(front_matter)}\n---\n\n{text}\n")
    if before is not None and not _is_unedited(before):
        return False
    if card == before:
        return True
    with storage_errors(folder.name):
        if folder.root is not None and not folder.work.is_dir():
            # A split set or a share has no private folder for temporary files, and must not gain one.
            with atomic_write(folder.root / CARD) as file:
                file.write(card)
        else:
            folder.prepare()
            folder.write(CARD, card)
    return True


def write_card(folder: Folder, manifests: Mapping[str | None, Manifest]) -> str:
    """Describe a folder of shards, or the splits in it. Says what was done."""
    jobs = [each.job for each in manifests.values()]
    format = jobs[0].format.name
    if format not in ("webdataset", "parquet", "files"):
        return f"No {CARD}: Hugging Face datasets does not read {format}."
    if any((job.format.name, job.classes) != (format, jobs[0].classes) for job in jobs):
        return f"No {CARD} for the whole set: its splits differ in their format or their classes."
    text = (
        f"# Image dataset\n\nImages in the {format} format. `sizes.json` counts the samples of each shard.\n\n"
        '```python\nimport datasets\n\ndataset = datasets.load_dataset("path/to/this/folder")\n```\n'
    )
    if put_card(folder, _front_matter(manifests), text):
        return f"{CARD}: a dataset card, for Hugging Face datasets."
    return f"{CARD} is yours, and was left as it is. For a new dataset card, move it away and run this again."


def write_set_card(folder: Folder) -> str:
    """Describe a split set. It raises UsageError unless every split is complete."""
    return write_card(folder, open_splits(folder, remedy="finish it first"))
