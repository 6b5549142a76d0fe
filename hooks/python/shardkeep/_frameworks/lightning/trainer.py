"""A Trainer's saves and loads."""

import contextlib
import functools
import signal
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from shardkeep import Keeper
from shardkeep._frameworks.data.loaders import swapped
from shardkeep._frameworks.lightning import gradients
from shardkeep._frameworks.lightning.contents import Contents, Lazy
from shardkeep._frameworks.lightning.loop import Loop
from shardkeep._frameworks.lightning.loop_events import LoopEvents, Original
from shardkeep._frameworks.lightning.resume import Resume
from shardkeep._frameworks.lightning.session import (
    OWN,
    Session,
    is_as_stored,
    numbered_names,
    with_keys_of,
)
from shardkeep.errors import MismatchError

KEY = "_shardkeep"  # the attribute in which a Trainer has its Checkpoints


class Checkpoints:
    """Of one Trainer. Most methods take the place of an `original` of Lightning's."""

    def __init__(self, trainer: Any, package: str) -> None:
        self._trainer = trainer
        self._loop = Loop(trainer)
        self._session = Session(self._loop, functools.partial(self.save, None, False), package)
        self.events = LoopEvents(self._loop, self._session)
        # As fit() or its kind was given them.
        self._path: Any = None
        self._weights_only: bool | None = None
        self._source: Contents | None = None  # of the load under way
        self._has_renamed = False  # a hook has, or one of that load has dropped weights
        self._has_stored_weights = False  # and no hook has put others in their place

    def __reduce__(self) -> Any:
        """A process that is spawned makes its own."""
        return type(None), ()

    @property
    def keeper(self) -> Keeper:
        return self._session.integration.keeper

    def begin_run(self, model: Any, path: Any, weights_only: bool | None) -> None:
        self._path, self._weights_only, self.events.resume = path, weights_only, None
        is_same = self._session.name_of(model) is not None
        if self._trainer.state.fn == "fit" or self._shards() or not is_same:
            self._session.close()  # whose wrapper Lightning is about to replace

    def track(self) -> None:
        trainer, known = self._trainer, self._session.objects.get("model")
        # After a fit, Lightning drops DDP's wrapper and keeps the optimizers.
        model = known if self._session.name_of(trainer.model) else trainer.model
        optimizers = trainer.optimizers if trainer.state.fn == "fit" or not self._shards() else []
        self._session.track({"model": model, **numbered_names("optimizer", optimizers)})

    def save(self, path: str | None, weights_only: bool | None) -> None:
        if self._loop.window.is_computing:  # the run that is resumed has made that save
            return
        self.track()
        session = self._session

        def make() -> tuple[dict[Any, Any], Any]:
            entries = self._dump(weights_only)
            if not entries.get("optimizer_states"):
                return entries, None
            has_any = session.integration.progress.is_accumulating
            unused = gradients.read(session.objects.values()) if has_any else None
            return entries, self._loop.describe(unused)

        with self._loop.saving():  # whose snapshots have the RNG state
            session.save(path, self._trainer.strategy, make, left_out=["@random"])

    def resume_start(self, original: Original, path: Any = None, **options: Any) -> None:
        connector, weights_only = self._trainer._checkpoint_connector, options.get("weights_only")
        weights_only = self._weights_only if weights_only is None else weights_only
        options = {} if weights_only is None else {"weights_only": weights_only}
        strategy = self._trainer.strategy
        self._source = source = self._session.open(path, strategy, weights_only) if path else None
        if source is None:
            return original(path, **options)  # type: ignore[no-any-return]
        entries = source.entries()
        if "pytorch-lightning_version" not in entries:
            raise MismatchError(
                f"{source.path} was not saved by a Lightning Trainer; load its weights with "
                "model.load_state_dict(torch.load(path)['model'])"
            )
        module = sys.modules[type(connector).__module__]
        module.rank_zero_info(f"Restoring states from the checkpoint path at {source.path}")
        connector._ckpt_path = path
        connector._loaded_checkpoint = module._pl_migrate_checkpoint(entries, source.path)
        return None

    def restore_model(self, original: Original) -> None:
        trainer, source = self._trainer, self._source
        if source is None:
            return original()  # type: ignore[no-any-return]
        entries, module = trainer._checkpoint_connector._loaded_checkpoint, trainer.lightning_module
        weights = entries["state_dict"]
        if not self._shards():
            entries["state_dict"] = with_keys_of(module, weights)
            before = dict(entries["state_dict"])
            original()
            after = entries["state_dict"]
            was_renamed = all(map(weights.reference.get, ("is_cut", "changed")))  # in the save
            self._has_renamed = was_renamed or before.keys() != after.keys()
            are_same = all(after.get(key) is one for key, one in before.items())
            self._has_stored_weights = are_same and is_as_stored(weights)
            return None
        # As in stock code, these strategies load before the hooks, and their optimizers too.
        self.track()
        optimizers = self._stored_optimizers() if trainer.state.fn == "fit" else []
        is_strict = module.strict_loading and not weights.reference.get("is_cut")
        self._session.load(source, optimizers, [(trainer.model, weights)], is_strict)
        with swapped(trainer.strategy, load_model_state_dict=lambda *_, **__: None):
            original()
        return None

    def restore_training_state(self, original: Original) -> None:
        self.track()
        original()
        if taken := self._session.integration.signals:  # Lightning is about to set its handlers
            self._trainer._signal_connector._register_signal = functools.partial(_handle, taken)
        source, self._source = self._source, None
        integration, optimizers = self._session.integration, self._session.optimizers()
        # Lightning itself loads the optimizers of a stock checkpoint, and those that a hook read.
        if self._trainer.ckpt_path and (source is None or not integration.progress.step):
            integration.note_load(self._trainer.global_step // max(len(optimizers), 1))
        # The tuner loads a checkpoint of its own too, and sets the loop up by itself.
        is_resume = self._trainer.state.fn == "fit" and self._trainer.ckpt_path == self._path
        note = source.note("resume") if source and is_resume else None
        if source and note and note["counts"] == self._loop.counts():  # unless a hook has set them
            self.events.resume = Resume(self._loop, note)
            self._session.load(source, [OWN, "@buckets"])

    def restore_optimizers(self, original: Original) -> None:
        entries, source = self._trainer._checkpoint_connector._loaded_checkpoint, self._source
        states = entries["optimizer_states"]
        is_each_there = len(states) == len(self._trainer.optimizers)
        if source and is_each_there and all(map(is_as_stored, states)) and not self._has_renamed:
            # The weights take their extra precision from DeepSpeed's masters.
            model = ["model"] * (source.checkpoint.has_masters and self._has_stored_weights)
            self._session.load(source, model + self._stored_optimizers())
        else:
            entries["optimizer_states"] = list(map(dict, states))
            original()

    def call_callbacks(self, original: Original, hook: str, *args: Any, **kwargs: Any) -> None:
        # The tuner saves in the first, and a script may have replaced its optimizers by the second.
        if hook in ("on_fit_start", "on_train_batch_start"):
            self.track()
        with self._keeping_the_load() if hook == "on_fit_start" else contextlib.nullcontext():
            self.events.call_callbacks(original, hook, *args, **kwargs)

    @contextlib.contextmanager
    def _keeping_the_load(self) -> Iterator[None]:
        """The tuner's own would end it half done, and the fit would begin at step 0."""
        connector = self._trainer._checkpoint_connector
        own = self._source, self._has_renamed, self._has_stored_weights
        stock = connector._ckpt_path, connector._loaded_checkpoint
        yield
        if own[0] is not None:
            self._source, self._has_renamed, self._has_stored_weights = own
            connector._ckpt_path, connector._loaded_checkpoint = stock

    def _shards(self) -> bool:
        return bool(self._trainer.strategy.restore_checkpoint_after_setup)

    def _stored_optimizers(self) -> list[str]:
        entries = self._trainer._checkpoint_connector._loaded_checkpoint
        states = entries.get("optimizer_states", [])
        return list(numbered_names("optimizer", self._trainer.optimizers)) if states else []

    def _dump(self, weights_only: bool | None) -> dict[Any, Any]:
        """Lightning's own dict, for which nothing is gathered unless a hook reads it."""
        trainer, session = self._trainer, self._session
        lazy = session.lazy_state("model")
        # Whole weights cost nothing, and hooks may count on a real dict.
        if not self._shards():
            lazy = Lazy(lazy.reference, trainer.strategy.lightning_module_state_dict)
        given: Mapping[str, Any] = lazy if self._shards() else lazy.data

        def optimizer_state(optimizer: Any) -> Lazy | None:
            name = session.name_of(optimizer)
            return session.lazy_state(name) if name else None

        with swapped(
            trainer.strategy,
            lightning_module_state_dict=lambda: given,
            optimizer_state=optimizer_state,
        ):
            entries: dict[Any, Any] = trainer._checkpoint_connector.dump_checkpoint(weights_only)
        if not session.optimizers() and "optimizer_states" in entries:
            entries["optimizer_states"] = []
        if isinstance(entries.get("state_dict"), Mapping):
            entries["state_dict"] = session.refer_to(
                lazy, entries["state_dict"], bool(entries.get("optimizer_states"))
            )
        return entries


def _handle(taken: set[int], number: int, handler: Any) -> None:
    if number not in taken:
        signal.signal(number, handler)
