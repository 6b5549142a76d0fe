"""The callbacks and the module get a hook in turns. Any may save, before the rest have had it."""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from shardkeep._frameworks.data.loaders import swapped
from shardkeep.errors import Error

logger = logging.getLogger("shardkeep")

BATCH_END = "on_train_batch_end"
VALIDATION_END = "on_validation_end"
EPOCH_END = "on_train_epoch_end"
_MODULE = "the module"
# Of what a resume begins again, if a save has broken it off.
_REPEATED = "on_train_epoch_start", "on_train_batch_start", "on_before", "on_after", "on_validation"


class Turns:
    """At the end of a batch, a validation or an epoch."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.taken = 0  # of the latest hook, with the one under way
        self.waiting: list[str] = []  # for it, of those that do anything in it
        self.arguments: list[Any] = []  # of this batch's end, if a resume may need them
        # Until the next batch. A hook may then fail for lack of what earlier ones have collected.
        self.has_just_resumed = False
        self._given: set[str] = set()  # the other hooks since the last such end

    @property
    def has_had_backward(self) -> bool:
        """In the batch under way."""
        return "on_after_backward" in self._given

    def note_hook(self, hook: str) -> None:
        if hook.startswith(_REPEATED):
            self._given.add(hook)

    def begin_batch(self) -> None:
        self.has_just_resumed = False
        self._given.clear()
        self.arguments.clear()

    def give(
        self,
        hook: str,
        arguments: Sequence[Any],
        take_snapshot: Callable[[], None],
        only: Collection[str] | None = None,
    ) -> None:
        """Another rank may save in any turn, so this one needs a snapshot from there."""
        owners = {k: one for k, one in self._owners(hook).items() if only is None or k in only}
        takers = _takers(owners, hook)
        if arguments and self._others_than_monitors(takers[1:]) and _is_plain(arguments):
            self.arguments[:] = arguments
        self._given.clear()
        self.taken, self.waiting = 0, takers
        take_snapshot()
        try:
            for name, owner in owners.items():
                if is_taker := self.waiting[:1] == [name]:
                    self.taken, self.waiting = self.taken + 1, self.waiting[1:]
                try:
                    self._call(owner, hook, arguments)
                except Exception as error:
                    if not self.has_just_resumed or _is_monitor(owner) or isinstance(error, Error):
                        raise
                    _warn_of_missed(name, hook, repr(error))
                if is_taker and not _is_monitor(owner):
                    take_snapshot()
        finally:
            self.waiting = []

    def takers_of(self, hook: str) -> list[str]:
        return _takers(self._owners(hook), hook)

    def drop_arguments_unless_needed(self) -> None:
        """They have a batch of the data, which a checkpoint should not hold without a reason."""
        if not self._others_than_monitors(self.waiting):
            self.arguments.clear()

    def without_arguments(self, waiting: list[str]) -> list[str]:
        """Those that can end a batch of which nothing is stored."""
        missed = self._others_than_monitors([k for k in self._owners(BATCH_END) if k in waiting])
        for name in missed:
            _warn_of_missed(name, BATCH_END, "its arguments are not stored")
        return [name for name in waiting if name not in missed]

    def repeated(self) -> list[str]:
        """The callbacks with state that have had a hook which a resume from here calls again."""
        return [
            type(one).__name__
            for one in self._trainer.callbacks
            if any(_overrides(one, hook) for hook in self._given)
            and not is_a(one, "ProgressBar", "Checkpoint", "EarlyStopping")
            and one.state_dict()
        ]

    def _owners(self, hook: str) -> dict[str, Any]:
        """In order. At a batch's end too the monitors are last, to see the module's average."""
        counts: Counter[str] = Counter()
        callbacks = {}
        for one in self._trainer.callbacks:
            counts[key := one.state_key] += 1
            callbacks[key if counts[key] == 1 else f"{key} {counts[key]}"] = one
        last = {
            k: one for k, one in callbacks.items() if hook != VALIDATION_END and _is_monitor(one)
        }
        first = {name: one for name, one in callbacks.items() if name not in last}
        return first | {_MODULE: self._trainer.lightning_module} | last

    def _others_than_monitors(self, names: Collection[str]) -> list[str]:
        owners = self._owners(BATCH_END) if names else {}
        return [name for name in names if not _is_monitor(owners.get(name))]

    def _call(self, owner: Any, hook: str, arguments: Sequence[Any]) -> None:
        """As Lightning does."""
        trainer, module = self._trainer, self._trainer.lightning_module
        if owner is module:
            label = f"[LightningModule]{type(module).__name__}"
        else:
            label, arguments = f"[Callback]{owner.state_key}", (trainer, module, *arguments)
        if callable(method := getattr(owner, hook)):
            with (
                swapped(module, _current_fx_name=hook),
                trainer.profiler.profile(f"{label}.{hook}"),
            ):
                method(*arguments)


def is_a(given: Any, *names: str) -> bool:
    """By name, since Lightning has each class in two packages."""
    return any(kind.__name__ in names for kind in type(given).__mro__)


def _is_monitor(owner: Any) -> bool:
    return is_a(owner, "Checkpoint", "EarlyStopping")


def _takers(owners: dict[str, Any], hook: str) -> list[str]:
    return [
        k for k, one in owners.items() if _overrides(one, hook) and not is_a(one, "ProgressBar")
    ]


def _overrides(owner: Any, hook: str) -> bool:
    name = getattr(getattr(owner, hook, None), "__qualname__", "")
    return name not in (f"Callback.{hook}", f"ModelHooks.{hook}")


def _is_plain(value: Any) -> bool:
    if type(value) is dict:
        return _is_plain(list(value.items()))
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return type(value) in (torch.Tensor, int, float, bool, str, type(None))


def _warn_of_missed(name: str, hook: str, cause: str) -> None:
    logger.warning(
        "the checkpoint was saved before %s had its %s, which cannot be made up for (%s). For an "
        "exact resume, save after that hook, or store what it needs in on_save_checkpoint",
        name,
        hook,
        cause,
    )
