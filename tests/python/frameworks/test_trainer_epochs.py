"""A resumed Trainer's epochs, which each version of transformers counts in a way of its own."""

import pytest
import torch
import transformers

import shardkeep
from ages import is_older, marking, since
from ranks import logged, names_in, run
from shardkeep.transformers import Trainer
from trainers import make_trainer, untied_gpt, weights_in
from training import assert_same


class Watches(transformers.TrainerCallback):
    def __init__(self):
        self.seen = []

    def on_step_end(self, args, state, control, train_dataloader, **_):
        self.seen.append((state.epoch, state.num_train_epochs, len(train_dataloader)))


def train(make, source=None, callbacks=(), **options):
    """Gives each step's loss, and what a callback has seen at those that this job took."""

    def rank_main(rank):
        watcher, folder = Watches(), "again" if source else "run"
        given = {"max_steps": -1, "num_train_epochs": 2, "output_dir": folder} | options
        trainer = make_trainer(
            "local", make, lambda: untied_gpt(0.2), bool(source), [watcher, *callbacks], **given
        )
        trainer.train(source)
        assert not vars(trainer).keys() & {"_inner_training_loop", "get_train_dataloader"}
        return [one["loss"] for one in trainer.state.log_history if "loss" in one], watcher.seen

    return run(1, rank_main)[0]


def assert_each_checkpoint_resumes(make=Trainer, **options):
    losses, seen = train(make, **options)
    assert len(losses) >= 4
    for step in range(1, len(losses) + 1):
        assert train(make, f"run/checkpoint-{step}", **options) == (losses, seen[step:]), step
    return losses, seen


# Of 90 samples. With the second, transformers 4.51 carries gradients over into the next epoch.
@pytest.mark.parametrize(("batch", "accumulation"), [(8, 5), (13, 4)])
def test_an_epoch_that_ends_with_a_short_step(batch, accumulation):
    options = {"per_device_train_batch_size": batch}
    options |= {"gradient_accumulation_steps": accumulation, "max_steps": 6}
    ours = assert_each_checkpoint_resumes(**options)
    assert ours == train(transformers.Trainer, save_strategy="no", **options)


@pytest.mark.parametrize("kind", ["ddp", "fsdp2", "deepspeed 2"])
def test_a_save_at_the_end_of_such_an_epoch_resumes_and_warns_if_gradients_were_left(kind):
    def train_by_epochs(folder, source=None):
        def rank_main(rank):
            sizes = {"per_device_train_batch_size": 7, "gradient_accumulation_steps": 4}
            trainer = make_trainer(kind, output_dir=folder, save_strategy="epoch", **sizes)
            trainer.train(source)
            return trainer.state.global_step, logged

        return run(2, rank_main)[0]

    steps, warnings = train_by_epochs("run")
    is_left = is_older("transformers", "4.52")
    assert ["that no step has used" in one for one in warnings] == [True] * 2 * is_left
    assert train_by_epochs("again", f"run/{names_in('run')[0]}")[0] == steps
    assert_same(weights_in("again/checkpoint-3"), weights_in("run/checkpoint-3"))


def test_a_loader_that_is_not_prepared_goes_on_by_the_step():
    class WithOwnLoader(Trainer):
        def get_train_dataloader(self):
            return torch.utils.data.DataLoader(self.train_dataset, 30, generator=torch.Generator())

    assert_each_checkpoint_resumes(WithOwnLoader)


def test_a_callback_that_ends_each_epoch_early_gets_no_further_one():
    class EndsEpochs(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_epoch_stop = state.global_step % 2 == 0

    options = {"callbacks": [EndsEpochs()]}
    unbroken = train(Trainer, **options)
    assert train(Trainer, "run/checkpoint-1", **options) == (unbroken[0], unbroken[1][1:])


def test_data_that_is_further_on_than_the_step_takes_another_epoch():
    train(Trainer, per_device_train_batch_size=60, max_steps=1)
    _, seen = train(Trainer, "run/checkpoint-1", per_device_train_batch_size=30, max_steps=6)
    assert [round(3 * epoch) for epoch, *_ in seen] == [3, 4, 5, 6, 7]


SHARDED = "fsdp1 full_shard", "fsdp2"
NEEDS_A_SECOND = since("transformers", "5.3", "second train() under FSDP")


@pytest.mark.parametrize("kind", marking(["ddp", *SHARDED], NEEDS_A_SECOND, *SHARDED))
def test_a_second_train_of_one_trainer_resumes_its_optimizer_too(kind):
    def rank_main(rank):
        trainer = make_trainer(kind)
        trainer.train()
        trainer.args.output_dir = "again"
        trainer.train("run/checkpoint-1")

    run(2, rank_main)
    assert_same(*(shardkeep.read(f"{name}/checkpoint-3") for name in ("again", "run")))
