"""Runs each trainer on real ranks over the folder `shards`, and writes what every rank saw to results.json.

The libraries are slow to import, so this process imports them once and forks the ranks of each run.
"""

import datetime
import json
import multiprocessing
import os
import shutil
import tempfile
import traceback
import warnings
from functools import partial
from pathlib import Path

import accelerate
import lightning
import torch
import transformers
from torch.utils.data import DataLoader

from img2shards.torch import ShardLoader, ShardStream, ShardTrainer

EPOCHS = 3
BATCH = 2
STOP = 21
"""Steps before the stop: in the second epoch, which has 15 on two ranks."""


def numbered(sample):
    return {"keys": torch.tensor(int(sample["key"]))}


def stream(**options):
    return ShardStream("shards", shuffle=True, buffer_size=5, transform=numbered, **options)


class Recorder(torch.nn.Module):
    """Its gradients are reduced at each step, so ranks that took different numbers of steps would never end."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.seen = []

    def forward(self, keys):
        self.seen.append(keys.tolist())
        return {"loss": (self.weight * keys.float()).mean() * 1e-9}


def with_accelerate(workers, stop=None, resume=False):
    accelerator, recorder = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=4), Recorder()
    optimizer, loader = torch.optim.SGD(recorder.parameters()), ShardLoader(stream(), BATCH, num_workers=workers)
    model, optimizer, loader = accelerator.prepare(recorder, optimizer, loader)
    if resume:
        accelerator.load_state("accelerate")
    for _ in range(loader.epoch, EPOCHS):
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch)["loss"])
            if len(recorder.seen) == stop:
                accelerator.save_state("accelerate")
                return recorder.seen
        assert accelerator.sync_gradients, "The last batch of an epoch ends the accumulation."
    return recorder.seen


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.recorder, self.validations = Recorder(), 0

    def training_step(self, batch):
        return self.recorder(**batch)["loss"]

    def validation_step(self, batch):
        self.validations += 1

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def with_lightning(workers, stop=None, resume=False, loader=ShardLoader, data=stream):
    module, ranks = Module(), int(os.environ["WORLD_SIZE"])
    saving = lightning.pytorch.callbacks.ModelCheckpoint("lightning", "stop", every_n_train_steps=stop or 10**6)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy="ddp" if ranks > 1 else "auto",
        max_epochs=EPOCHS,
        max_steps=stop or -1,
        callbacks=[saving],
        logger=False,
        enable_progress_bar=False,
        num_sanity_val_steps=0,
    )
    training, validation = loader(data(batch_size=BATCH), BATCH, num_workers=workers), ShardLoader(stream(), 60)
    trainer.fit(module, training, validation, ckpt_path="lightning/stop.ckpt" if resume else None)
    assert stop or module.validations == EPOCHS - resume, "Each epoch ends in a validation."
    return module.recorder.seen


class Stop(transformers.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step:
            control.should_save = control.should_training_stop = True


def with_transformers(workers, stop=None, resume=False, trainer=ShardTrainer, accumulation=1, data=stream):
    recorder = Recorder()
    arguments = transformers.TrainingArguments(
        "transformers",
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=accumulation,
        dataloader_num_workers=workers,
        save_strategy="no",
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
    )
    training = trainer(recorder, arguments, train_dataset=data(), callbacks=[Stop(stop)])
    training.train(resume_from_checkpoint=resume)
    seen = list(recorder.seen)
    if trainer is ShardTrainer and not stop:
        training.evaluate(stream())
        evaluated = accelerate.utils.gather_object(recorder.seen[len(seen) :])
        assert len({key for batch in evaluated for key in batch}) == 60, "Evaluation has every sample too."
    return seen


def while_it_downloads(train):
    """The last two shards are committed once the first epoch has begun."""
    folder = Path(shutil.copytree("shards", tempfile.mkdtemp(dir=".") + "/shards"))
    hidden = [path.rename(path.with_suffix(".hidden")) for path in folder.glob("0000[34]_stats.json")]

    def committing(sample):
        while hidden:
            (path := hidden.pop()).rename(path.with_suffix(".json"))
        return numbered(sample)

    growing = partial(ShardStream, folder, shuffle=True, transform=committing, allow_partial=True, epoch_size=24)
    return train(0, stop=12 * EPOCHS, data=growing)


def prepared(loader, **config):
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=accelerate.DataLoaderConfiguration(**config))
    return accelerator.prepare(loader)


def keys_of(loader):
    return [batch["keys"].tolist() for batch in loader]


def resumed_at_a_step():
    dataset = stream(batch_size=BATCH)
    loader = prepared(DataLoader(dataset, BATCH, num_workers=2))
    dataset.set_epoch(1, step=12)
    found = keys_of(loader) + keys_of(loader)
    expected = ShardLoader(stream(), BATCH, num_workers=2)
    expected.set_epoch(1)
    return found, keys_of(expected)[12:] + keys_of(expected)


def skipped_twice():
    loader = prepared(ShardLoader(stream(), BATCH))
    loader.set_epoch(0, step=3)
    return keys_of(accelerate.skip_first_batches(loader, 3))


def saved_behind_accelerate():
    dataset = stream()
    next(iter(prepared(DataLoader(dataset, BATCH))))
    return dataset.state_dict()


def as_rank(function, rank, ranks, scratch):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
    # The group meets through a file, so nothing listens on this port.
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="29500")
    if ranks > 1:
        patience = datetime.timedelta(seconds=120)
        torch.distributed.init_process_group("gloo", f"file://{scratch}/group", patience, world_size=ranks, rank=rank)
    else:
        del os.environ["RANK"], os.environ["LOCAL_RANK"]
    try:
        result = function()
    except Exception:
        result = traceback.format_exc()
    Path(scratch, str(rank)).write_text(json.dumps(result))


def on_ranks(ranks, function, *arguments, **keywords):
    """What the function gave on each rank, or its traceback."""
    with tempfile.TemporaryDirectory() as scratch:
        fork = multiprocessing.get_context("fork")
        processes = [
            fork.Process(target=as_rank, args=(lambda: function(*arguments, **keywords), rank, ranks, scratch))
            for rank in range(ranks)
        ]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
        return [json.loads(Path(scratch, str(rank)).read_text()) for rank in range(ranks)]


def main():
    warnings.simplefilter("ignore")
    results = {}
    for name, train in {
        "accelerate": with_accelerate,
        "lightning": with_lightning,
        "transformers": with_transformers,
    }.items():
        results[name] = {
            "whole": on_ranks(2, train, 2),
            "stopped": on_ranks(2, train, 2, stop=STOP),
            "same": on_ranks(2, train, 2, resume=True),
            "more": on_ranks(3, train, 0, resume=True),
            "fewer": on_ranks(1, train, 3, resume=True),
        }
    results["transformers"]["accumulating"] = on_ranks(1, with_transformers, 0, resume=True, accumulation=4)
    results["growing"] = {
        "lightning": on_ranks(1, while_it_downloads, with_lightning),
        "transformers": on_ranks(1, while_it_downloads, with_transformers),
    }
    results["refused"] = {
        "dispatched": on_ranks(2, lambda: keys_of(prepared(DataLoader(stream(), BATCH)))),
        "split": on_ranks(
            2, lambda: keys_of(prepared(DataLoader(stream(), BATCH, num_workers=1), dispatch_batches=False))
        ),
        "trainer": on_ranks(2, with_transformers, 0, trainer=transformers.Trainer),
        "skipped twice": on_ranks(1, skipped_twice),
        "saved behind": on_ranks(1, saved_behind_accelerate),
    }
    results["plain"] = {
        "lightning": on_ranks(2, with_lightning, 2, loader=DataLoader),
        "left to accelerate": on_ranks(2, lambda: keys_of(prepared(DataLoader(stream(rank=0, world_size=1), BATCH)))),
        "step": on_ranks(1, resumed_at_a_step),
    }
    Path("results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main()
