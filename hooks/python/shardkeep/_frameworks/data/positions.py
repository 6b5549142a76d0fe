"""The positions of all of an Accelerator's data loaders."""

import logging
import math
import weakref
from typing import Any

from shardkeep._frameworks.data import loaders, ulysses, workers
from shardkeep._frameworks.data.position import Position
from shardkeep._frameworks.data.replay import State
from shardkeep.extend import Progress

logger = logging.getLogger("shardkeep")


class Positions:
    """A saved one goes to the first loader that matches it and has none yet."""

    def __init__(self, accelerator: Any) -> None:
        workers.install_patches()
        self._accelerator: Any = weakref.proxy(accelerator)
        self.progress: Progress | None = None
        # A Trainer's, which asks for the position and runs as many epochs as it then needs.
        self.trainers_accumulation: int | None = None
        self._positions: list[Position] = []
        self._new_adapters: list[Any] = []
        self._unclaimed: list[State] = []
        self._claimed: list[tuple[State, Position]] = []

    def follow(self, prepared: list[Any]) -> None:
        known = {id(position.loader): position for position in self._positions}
        ours = [one for one in prepared if loaders.is_prepared(one)]
        self._positions = [known.get(id(one)) or Position(one, self) for one in ours]
        for adapter in self._new_adapters:
            if position := self.of(adapter):
                position.adapter = adapter
                adapter.iter = iter(adapter.dl)  # its first is from before there was a position
        self._new_adapters = []
        # A script may prepare its loaders after the load.
        for position in self._positions:
            if id(position.loader) not in known:
                self._claim(position, only_within_an_epoch=True)

    def note_results(self, prepared: Any) -> None:
        """What prepare() gives, before `follow`. Accelerate lists no adapter among its loaders."""
        results = prepared if isinstance(prepared, tuple) else [prepared]
        self._new_adapters += filter(ulysses.is_adapter, results)

    def of(self, loader: Any) -> Position | None:
        loader = loader.dl if ulysses.is_adapter(loader) else loader
        return next((one for one in self._positions if one.loader is loader), None)

    def forget_load(self) -> None:
        self._unclaimed, self._claimed = [], []

    def state_dict(self) -> list[State]:
        return [position.state_dict() for position in self._positions]

    def load_state_dict(self, states: list[State]) -> None:
        self._unclaimed, self._claimed = list(states), []
        for position in self._positions:
            position.forget()
            self._claim(position)
        is_any_afresh = len(self._claimed) < len(self._positions)
        for state in self._unclaimed if is_any_afresh and self._trains() else ():
            if state["batches"]:
                logger.warning(
                    "a dataloader was saved after batch %d, with %s samples. None in this job "
                    "has the same dataset and shuffling, so that position is not used. If you "
                    "have changed the data on purpose, no action is needed",
                    *(state["batches"], state["length"] or "a stream of"),
                )

    def describe_changes(self) -> list[str]:
        """Of the last load, if that was at another batch size."""
        return [
            f"The dataloader goes on from where it was in epoch {old['epoch']}, with "
            f"{new['batch_size']} samples in a batch of all ranks, and not {old['batch_size']}."
            for old, new in ((old, one.state_dict()) for old, one in self._claimed)
            if old["batches"] and old["batch_size"] != new["batch_size"]
        ]

    def count_steps(self) -> int:
        return self.progress.steps_seen if self.progress else 0

    def end_step(self) -> None:
        if self.progress and self.trainers_accumulation is None:
            self.progress.end_step()

    def accumulation(self) -> int:
        return int(self.trainers_accumulation or self._accelerator.gradient_accumulation_steps)

    def rereads_streams(self) -> bool:
        return not self.progress or self.progress.rereads_streams

    def steps_left_in_epoch(self, batches: int) -> int | None:
        if self.trainers_accumulation or not self.progress:
            return None
        steps = math.ceil(batches / self.accumulation())
        return steps - self.progress.step % steps

    def _trains(self) -> bool:
        return bool(self.progress and self.progress.has_optimizer)

    def _claim(self, position: Position, *, only_within_an_epoch: bool = False) -> None:
        for index, state in enumerate(self._unclaimed):
            # A job that only evaluates takes no place at which training stood.
            is_of_training = state.get("is_trained_on", True) and not self._trains()
            if not is_of_training and position.matches(state):
                self._claimed.append((self._unclaimed.pop(index), position))
                if state["batches"] or not only_within_an_epoch:
                    position.load_state_dict(state)
                return
