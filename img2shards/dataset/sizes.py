"""sizes.json: samples per shard, as open_clip reads it."""

import json

from img2shards.store.inventory import Inventory
from img2shards.store.names import SIZES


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
    document = json.dumps(sizes, indent=2).encode()
    if SIZES not in inventory.listing or inventory.folder.storage.read(SIZES) != document:
        inventory.folder.write(SIZES, document)
    return True
