"""What a finished folder gets for other readers: sizes.json for open_clip, its classes, and a dataset card."""

import json
from contextlib import suppress

from img2shards.dataset.splits import set_of
from img2shards.errors import DamageError, UsageError
from img2shards.folder.inventory import Inventory
from img2shards.folder.job.classes import write_classes
from img2shards.folder.names import SIZES


def write_sizes(inventory: Inventory) -> bool:
    """Write it if every shard has its marker, and say whether that is so."""
    if inventory.open_ended or not set(inventory.marked).issuperset(inventory.expected):
        return False
    suffix = inventory.job.format.suffix
    if suffix is None:
        return True
    sizes = {shard.stem + suffix: shard.marker.successes for shard in inventory.shards() if shard.marker}
    if len(sizes) != len(inventory.expected):
        return False
    if inventory.job.classes is not None:
        write_classes(inventory.folder, inventory.job.classes)
    document = json.dumps(sizes, indent=2).encode()
    if SIZES not in inventory.listing or inventory.folder.storage.read(SIZES) != document:
        # A run that finds sizes.json takes the folder for finished, so that file comes last.
        if inventory.job.format.name == "parquet" or (inventory.job.resharded or {}).get("side"):
            _describe(inventory)
        inventory.folder.write(SIZES, document)
    return True


def _describe(inventory: Inventory) -> None:
    """Only a card can tell Hugging Face `datasets` that a column of bytes holds images, or where the splits are."""
    # The card's module loads pyarrow.compute, which other downloads need not wait for.
    from img2shards.dataset.card import write_card, write_set_card
    from img2shards.dataset.read.manifest import make_manifest

    folder = inventory.folder
    # Shards that are damaged, or whose columns disagree, are for `verify` and `index` to name.
    with suppress(DamageError, UsageError):
        if inventory.job.format.name == "parquet":
            write_card(folder, {None: make_manifest(inventory)})
        if (whole := set_of(folder, inventory.job)) is not folder:  # Only the last split to finish succeeds.
            write_set_card(whole)
