"""Closes the keepers of Accelerators that a script has dropped, so that their models are freed."""

import gc
import threading
import weakref

from shardkeep import _process_group
from shardkeep._keeper import Keeper, open_keepers

_owners: weakref.WeakKeyDictionary[Keeper, weakref.ref[object]] = weakref.WeakKeyDictionary()


def open_keeper_for(owner: object) -> Keeper:
    """All ranks. One that has dropped its Accelerator must serve the others until they have too."""
    if any(keeper in _owners for keeper in open_keepers):
        gc.collect()  # which may close some
    for keeper in [keeper for keeper in open_keepers if keeper in _owners]:
        if _owners[keeper]() is None and keeper._core.call_roll("the release").are_all:
            keeper.close()
    keeper = Keeper()
    _owners[keeper] = weakref.ref(owner)
    if _process_group.rank_and_ranks()[1] == 1:
        weakref.finalize(owner, _close_alone, weakref.ref(keeper)).atexit = False
    return keeper


def _close_alone(reference: weakref.ref[Keeper]) -> None:
    keeper = reference()
    # The collector also runs on the keeper's own threads, which closing would wait for.
    if keeper is not None and threading.current_thread() is threading.main_thread():
        keeper.close()
