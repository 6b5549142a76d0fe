"""The batches since the last optimizer step, whose gradients a resume can compute again.

The weights have not changed in between. So this needs nothing of an engine's buffers, and nothing
of a rank that has gone on since the save.
"""

import contextlib
import copy
import inspect
import logging
import sys
from collections import OrderedDict, deque
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from shardkeep._frameworks.data.identity import holds_on_all_ranks
from shardkeep._frameworks.data.loaders import swapped
from shardkeep._frameworks.lightning.train_data import TrainData
from shardkeep.extend import RandomStates

logger = logging.getLogger("shardkeep")

State = dict[str, Any]

_MOST_BATCHES = 1024  # weight averaging takes a whole epoch for one window
_CHANGED_IN_PLACE = list, dict, set, deque
_OF_ANY_MODULE = frozenset(vars(nn.Module()))


class Window:
    def __init__(self, trainer: Any, data: TrainData) -> None:
        self._trainer = trainer
        self._data = data
        self.batches: list[State] = []  # the place before each
        self.is_computing = False

    def begin_batch(self, place: State) -> None:
        """`place` has the RNG state and the data's position before it is fetched."""
        trainer, progress = self._trainer, self._epoch_loop.batch_progress
        # DeepSpeed counts on from one epoch to the next.
        is_engines = trainer.strategy.handles_gradient_accumulation
        count = getattr(trainer.model, "micro_steps", 0) if is_engines else progress.current.ready
        if is_first := count % trainer.accumulate_grad_batches == 0:
            self.batches.clear()
        # The last try found only the end of the data.
        elif self.batches and self.batches[-1]["batch"] > progress.total.ready:
            self.batches.pop()
        is_wanted = trainer.accumulate_grad_batches > 1 and len(self.batches) < _MOST_BATCHES
        if is_wanted and (is_first or self.batches):
            numbers = {"batch": progress.total.ready + 1, "index": progress.current.ready}
            self.batches.append(place | numbers)

    def end_batch(self, outputs: Any) -> None:
        if self.batches:
            self.batches[-1]["loss"] = _loss_in(outputs)

    def compute_again(self, saved: list[State], last: int, streams: RandomStates | None) -> bool:
        """Up to the batch with that number, on all ranks. False if it cannot.

        `streams` is None on another layout, where no loss is the same as before.
        """
        trainer, batches = self._trainer, [one for one in saved if one["batch"] <= last]
        takes_iterator = (
            "dataloader_iter" in inspect.signature(self._module.training_step).parameters
        )
        is_whole = bool(batches) and batches[-1]["batch"] == last
        if not holds_on_all_ranks(is_whole and not takes_iterator):
            return False
        are_same = True
        with self._leaving_only_gradients():
            for one in batches:
                if one is batches[0] or one["index"] == 0:
                    self._data.go_to(one["data"], None if streams else one["index"])
                if streams:
                    streams.load_state_dict(one["random"])
                loss, before = self._train(one), one.get("loss")
                if streams and loss is not None and before is not None:
                    are_same &= torch.allclose(loss.cpu(), before.to(loss.dtype), 1e-4, 0, True)
        self.batches[:] = batches
        if not holds_on_all_ranks(are_same) and trainer.is_global_zero:
            logger.warning(
                "the checkpoint was saved during gradient accumulation, and the batches since the "
                "last step now give other losses, so the resume is not exact. For an exact one, "
                "save just after an optimizer step"
            )
        return True

    def _train(self, place: State) -> torch.Tensor | None:
        """As the loop does, but with no hooks around the batch, no scheduler and no validation."""
        trainer, loop, index = self._trainer, self._epoch_loop, place["index"]
        trainer.fit_loop.epoch_progress.current.completed = place["data"]["epoch"]
        trainer.fit_loop.epoch_progress.current.processed = place["data"]["epoch"]
        loop.batch_progress.current.ready, loop.batch_progress.is_last_batch = index + 1, False
        batch = trainer.precision_plugin.convert_input(next(trainer.fit_loop._data_fetcher)[0])
        batch = self._module._on_before_batch_transfer(batch, dataloader_idx=0)
        call = sys.modules[type(loop).__module__].call
        batch = call._call_strategy_hook(trainer, "batch_to_device", batch, dataloader_idx=0)
        if batch is None:
            return None
        arguments = loop._build_kwargs(OrderedDict(), batch, index)
        return _loss_in(loop.automatic_optimization.run(trainer.optimizers[0], index, arguments))

    @contextlib.contextmanager
    def _leaving_only_gradients(self) -> Iterator[None]:
        """The checkpoint has what these batches did to buffers, counters and the like."""
        fit, loop = self._trainer.fit_loop, self._epoch_loop
        counters = (
            fit.epoch_progress,
            loop.batch_progress,
            loop.automatic_optimization.optim_progress,
        )
        counts = [copy.deepcopy(one.state_dict()) for one in counters]
        buffers = {key: one.clone() for key, one in self._module.named_buffers()}
        attributes = [
            (one, _copy_attributes(one)) for one in (self._module, *self._trainer.callbacks)
        ]
        with swapped(self, is_computing=True):
            yield
        for counter, count in zip(counters, counts, strict=True):
            counter.load_state_dict(count)
        for key, one in self._module.named_buffers():
            one.data = buffers.get(key, one)
        for owner, kept in attributes:
            vars(owner).update(kept)

    @property
    def _module(self) -> Any:
        return self._trainer.lightning_module

    @property
    def _epoch_loop(self) -> Any:
        return self._trainer.fit_loop.epoch_loop


def _loss_in(outputs: Any) -> torch.Tensor | None:
    loss = outputs.get("loss") if isinstance(outputs, dict) else None
    return loss if type(loss) is torch.Tensor else None


def _copy_attributes(owner: Any) -> State:
    """Puts a copy in the place of each that may change, and returns them as they are."""
    kept = {key: one for key, one in vars(owner).items() if key not in _OF_ANY_MODULE}
    for key, one in kept.items():
        if type(one) is torch.Tensor and not one.requires_grad:
            vars(owner)[key] = one.clone()
        elif type(one) in _CHANGED_IN_PLACE:
            vars(owner)[key] = copy.copy(one)
    return kept
