"""Lightning's Trainer and Fabric under every strategy, on the CPU."""

import functools
import itertools
import logging
import os
import random
import types
import warnings
from pathlib import Path

import lightning
import numpy as np
import torch
import torch.distributed as dist
from deepspeed import DeepSpeedEngine
from lightning.fabric import strategies as of_fabric
from lightning.pytorch import strategies as of_trainer
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import shardkeep.lightning
from engines import as_torchrun_would, deepspeed_config
from ranks import logged, run

KINDS = ["single", "ddp", "fsdp", "fsdp2", "tp", "deepspeed 2", "deepspeed 3"]
SAMPLES, BATCH = 48, 8  # of all ranks together

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
logging.getLogger("lightning.fabric").setLevel(logging.ERROR)
logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.ERROR)


def ranks_of(kind):
    return 1 if kind == "single" else 2


def settings_for(kind, strategies, **options):
    """Lightning refuses FSDP and DeepSpeed on the CPU, by the classes that it is given."""
    warnings.simplefilter("ignore")
    if kind == "single":
        return {"accelerator": "cpu", "devices": 1}
    as_torchrun_would()
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    words, ranks = kind.split(), dist.get_world_size()
    if words[0] == "fsdp":
        make = FullyShardedDataParallel.__init__

        def on_the_cpu(self, *args, **kwargs):
            make(self, *args, **kwargs | {"device_id": torch.device("cpu")})

        FullyShardedDataParallel.__init__ = on_the_cpu
        strategy = type("OnTheCpu", (strategies.FSDPStrategy,), {})(
            auto_wrap_policy=None if "whole" in words else {Block},
            state_dict_type="sharded" if "sharded" in words else "full",
        )
    elif words[0] == "deepspeed":
        strategies.deepspeed.CUDAAccelerator = object
        strategies.deepspeed._validate_device_index_selection = lambda devices: None
        strategies.deepspeed.argparse = types.SimpleNamespace(Namespace=lambda device_rank: None)
        config = deepspeed_config(words)
        del config["bf16"], config["fp16"]
        strategy = strategies.DeepSpeedStrategy(config=config, process_group_backend="gloo")
    elif words[0] in ("fsdp2", "tp"):
        sizes = (ranks, 1) if words[0] == "fsdp2" else (1, ranks)
        strategy = strategies.ModelParallelStrategy(
            data_parallel_size=sizes[0], tensor_parallel_size=sizes[1], **options
        )
    else:
        strategy = strategies.DDPStrategy(find_unused_parameters="unused" in words)
    precision = "bf16-true" if "bf16" in words else "32-true"
    return {"accelerator": "cpu", "devices": ranks, "strategy": strategy, "precision": precision}


def make_trainer(kind, make=shardkeep.lightning.Trainer, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    callbacks = options.get("callbacks", ())
    saves = any(isinstance(one, lightning.pytorch.callbacks.Checkpoint) for one in callbacks)
    return make(
        **settings_for(kind, of_trainer), **quiet | {"enable_checkpointing": saves} | options
    )


def make_fabric(kind, make=shardkeep.lightning.Fabric):
    fabric = make(**settings_for(kind, of_fabric, parallelize_fn=parallelize))
    fabric.launch()
    return fabric


def assert_runs_as(kind, model):
    engine = kind.split()[0]
    wrappers = {
        "ddp": nn.parallel.DistributedDataParallel,
        "fsdp": FullyShardedDataParallel,
        "deepspeed": DeepSpeedEngine,
    }
    assert isinstance(model, wrappers.get(engine, nn.Module))
    assert any(isinstance(one, DTensor) for one in model.parameters()) == (
        engine in ("fsdp2", "tp")
    )


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, 8), nn.Linear(8, width)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


def make_net(width=6, dropout=0.2):
    return nn.Sequential(
        nn.Linear(5, width), nn.Dropout(dropout), Block(width), nn.Linear(width, 1)
    )


def parallelize(net, mesh):
    if mesh["tensor_parallel"].size() > 1:
        plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
        parallelize_module(net[2], mesh["tensor_parallel"], plan)
    else:
        for unit in (net[2], net):
            fully_shard(unit, mesh=mesh["data_parallel"])
    return net


class Samples(Dataset):
    """With `noise`, each draws from all three global generators."""

    def __init__(self, noise=0.0, length=SAMPLES):
        self.rows = torch.randn(length, 5, generator=torch.Generator().manual_seed(1))
        self.noise = noise

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index] + self.noise * (torch.randn(5) + random.random() + np.random.rand())


def make_loader(kind="single", noise=0.1, shuffle=True, **options):
    shares = 1 if kind in ("single", "tp") else dist.get_world_size()
    return DataLoader(Samples(noise), BATCH // shares, shuffle=shuffle, **options)


def make_plain_loader(kind):
    """Its batches are the same on any layout. Lightning's own sampler would shuffle."""
    shares, rank = (1, 0) if kind in ("single", "tp") else (dist.get_world_size(), dist.get_rank())
    sampler = DistributedSampler(Samples(), shares, rank, shuffle=False)
    return make_loader(kind, 0.0, None, sampler=sampler)


def loss_of(net, batch):
    return (net(batch) - batch.sum(1, keepdim=True)).float().square().mean()


def make_optimizer(parameters):
    """A large eps, since Adam makes a full step of a gradient that is only rounding noise."""
    return torch.optim.AdamW([one for one in parameters if one.requires_grad], 0.02, eps=1e-3)


class Regression(lightning.LightningModule):
    """`history` has what a resume must repeat: each loss, learning rate and epoch's metric."""

    def __init__(self, width=6, dropout=0.2, seed=0):
        super().__init__()
        self.save_hyperparameters()
        lightning.seed_everything(seed, verbose=False)
        self.net, self.history = make_net(width, dropout), []

    def configure_model(self):
        is_plain = not any(isinstance(one, DTensor) for one in self.parameters())
        if self.device_mesh is not None and is_plain:
            parallelize(self.net, self.device_mesh)

    def training_step(self, batch, index):
        batch = torch.cat(batch) if isinstance(batch, list) else batch
        loss = loss_of(self.net, batch)
        self.log("train", loss, on_step=False, on_epoch=True, sync_dist=True)
        rate = self.trainer.optimizers[0].param_groups[0]["lr"]
        self.history.append((self.current_epoch, index, self.global_step, loss.item(), rate))
        return loss

    def validation_step(self, batch, index):
        self.log("val", loss_of(self.net, batch), sync_dist=True)

    def test_step(self, batch, index):
        self.log("test", loss_of(self.net, batch), sync_dist=True)

    def configure_optimizers(self):
        optimizer = make_optimizer(self.parameters())
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def fit(kind, model=None, path=None, loader=make_loader, validates=True, **options):
    """The trainer, after a run of two epochs unless the options say otherwise."""
    model = Regression(seed=5 if path else 0) if model is None else model
    trainer = make_trainer(kind, **{"max_epochs": 2} | options)
    validation = make_loader(kind, 0.0, False) if validates else None
    trainer.fit(model, loader(kind), validation, ckpt_path=path)
    return trainer


def alone(test):
    """Runs it in a process of its own, since a Trainer changes its process."""

    @functools.wraps(test)
    def forked(*args, **kwargs):
        run(1, lambda _: test(*args, **kwargs))

    return forked


class Saver(lightning.Callback):
    """Saves in each call of those hooks in the second epoch, or in all."""

    def __init__(self, *hooks, alone=False, epochs=(1,)):
        self.count, self.alone, self.epochs = itertools.count(), alone, epochs
        for hook in hooks:
            setattr(self, hook, functools.partial(self.save, hook))

    def save(self, hook, trainer, *_):
        is_due = trainer.current_epoch in self.epochs and not trainer.sanity_checking
        if is_due and (trainer.is_global_zero or not self.alone):
            trainer.save_checkpoint(f"saved/{next(self.count):02}-{hook}.ckpt")


def check_resumes(kind, train, saver, count, pattern="saved/*"):
    """`train` takes a path to resume from and callbacks, and gives what must be the same."""
    wholes = run(ranks_of(kind), lambda _: train(None, [saver()]))
    paths = sorted(map(str, Path().glob(pattern)))
    assert len(paths) == count

    def rank_main(rank):
        for path in paths:
            (resumed, *rest), (whole, *expected) = train(path, []), wholes[rank]
            assert resumed == whole[-len(resumed) :], path
            assert rest == expected, path
            assert logged == [], path

    run(ranks_of(kind), rank_main)


def history_of(trainer):
    return trainer.lightning_module.history


def assert_goes_on(resumed, whole, count=None):
    assert resumed
    assert resumed == whole[-(count or len(resumed)) :]
