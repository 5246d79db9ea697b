"""One rank that trains while FOLDER/shards is downloaded: FOLDER RANK. Prints the keys of each epoch's batches.

The server holds back each further pair of shards until this script makes the file that lets it go.
"""

import datetime
import json
import sys
import time
from pathlib import Path

import torch

from img2shards.torch import ShardLoader, ShardStream


def main(folder, rank):
    def let_shards_come(count):
        (folder / f"wave-{count // 2 - 1}").touch()
        while len(list(folder.glob("shards/*_stats.json"))) < count:
            time.sleep(0.02)

    def open_loader():
        stream = ShardStream(folder / "shards", allow_partial=True, shuffle=True, buffer_size=3)
        return ShardLoader(stream, 2, num_workers=2, persistent_workers=True)

    def train(batch):
        torch.distributed.barrier()  # Ranks that took different numbers of steps would never end.
        return batch["key"]

    patience = datetime.timedelta(seconds=200)
    torch.distributed.init_process_group("gloo", f"file://{folder}/group", patience, world_size=2, rank=rank)
    let_shards_come(2)
    loader, seen = open_loader(), {}
    if rank == 0:
        len(loader)
    torch.distributed.barrier()
    let_shards_come(4)  # So rank 1 begins its first epoch with more shards in the folder than rank 0 had.
    seen["first"] = list(map(train, loader))
    seen["length"], seen["second"], states = len(loader), [], []
    for batch in loader:
        seen["second"].append(train(batch))
        states.append(json.loads(json.dumps(loader.state_dict())))
    let_shards_come(6)
    resumed = open_loader()
    resumed.load_state_dict(states[2])
    seen |= {"state": states[2], "resumed": list(map(train, resumed)), "third": list(map(train, resumed))}
    seen["third, never stopped"] = list(map(train, loader))
    torch.distributed.destroy_process_group()
    print(json.dumps(seen))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
