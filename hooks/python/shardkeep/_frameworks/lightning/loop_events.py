"""What a Trainer's loops report, for a save to describe and for a resume to steer."""

from collections.abc import Callable
from typing import Any

from shardkeep._frameworks.data.loaders import swapped
from shardkeep._frameworks.lightning.loop import ENDINGS, Loop, Stage
from shardkeep._frameworks.lightning.resume import Resume
from shardkeep._frameworks.lightning.session import Session

Original = Callable[..., Any]

BOOKMARKS = "_shardkeep_bookmarks"  # the attribute in which a CombinedLoader has its own


class LoopEvents:
    """Each public method takes the place of an `original` of Lightning's."""

    def __init__(self, loop: Loop, session: Session) -> None:
        self._trainer, self._loop, self._session = loop.trainer, loop, session
        self.resume: Resume | None = None  # until the loop goes on

    def call_callbacks(self, original: Original, hook: str, *args: Any, **kwargs: Any) -> None:
        if not self._is_training():
            original(hook, *args, **kwargs)
        elif hook not in ENDINGS:
            if hook == "on_train_batch_start":
                self._loop.begin_batch()
            self._loop.turns.note_hook(hook)
            original(hook, *args, **kwargs)
        elif not kwargs.get("monitoring_callbacks"):  # or they have just had it
            self._give_hook(hook, args)

    def call_module(self, original: Original, hook: str, *args: Any, **kwargs: Any) -> Any:
        has_had_it = hook in ENDINGS and self._is_training()
        return None if has_had_it else original(hook, *args, **kwargs)

    def run(self, original: Original) -> None:
        if self.resume:
            self.resume.set_counters()
        original()

    def on_run_start(self, original: Original) -> None:
        original()
        self._loop.find_metrics()
        if resume := self.resume:
            resume.restore(self._session.objects.values())
        if resume and resume.is_between_epochs:
            resume.end_epoch()
            self.resume = None

    def end_epoch(self, original: Original) -> None:
        original()
        self._loop.reach(Stage.EPOCH_DONE)

    def begin_epoch(self, reset: Original) -> None:
        """`reset` sets the counters back for a new one."""
        self._loop.find_metrics()
        if self.resume is None:
            reset()

    def begin_data(self, original: Original, fetcher: Any) -> None:
        resume, self.resume = self.resume, None
        if resume is None:
            return original(fetcher)  # type: ignore[no-any-return]
        with swapped(self._loop.epoch_loop, _restarting=True):  # so it makes no new iterator
            original(fetcher)
        return resume.end_batch()

    def begin_fetch(self, original: Original, fetcher: Any) -> None:
        self._loop.begin_fetch()
        original(fetcher)

    def end_batch(self, original: Original, fetcher: Any) -> None:
        try:
            original(fetcher)
        except SystemExit:  # how Lightning leaves, last of all, on SIGTERM
            self._loop.reach(Stage.BATCH_DONE)
            raise
        self._loop.reach(Stage.BATCH_DONE)

    def load_data_states(self, original: Original) -> None:
        """Lightning calls this between making its loaders and iterating them."""
        combined = self._trainer.fit_loop._combined_loader
        vars(combined)[BOOKMARKS] = self._loop.data.follow(combined, self.resume is not None)
        original()

    def _is_training(self) -> bool:
        return bool(self._trainer.state.fn == "fit" and not self._trainer.sanity_checking)

    def _give_hook(self, hook: str, arguments: tuple[Any, ...]) -> None:
        self._loop.give_hook(hook, arguments, self.resume.epoch_enders if self.resume else None)
        if ENDINGS[hook] == Stage.TRAINED:
            self._session.integration.save_if_due()
