"""Keeps a DataLoader's workers alive through a signal on which the job saves.

torchrun and Slurm signal the workers too, and the death of one raises an error in its rank.
"""

import functools
import os
import signal
import threading
from typing import Any

from torch.utils.data._utils import worker

_worker_loop = worker._worker_loop


def shelter_workers(signals: set[int]) -> None:
    """For workers that start from now on."""
    worker._worker_loop = functools.partial(_sheltered_loop, signals, os.getpid())


def _sheltered_loop(signals: set[int], rank: int, *args: Any, **kwargs: Any) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    threading.Thread(target=_obey_only_the_rank, args=(signals, rank), daemon=True).start()
    _worker_loop(*args, **kwargs)


def _obey_only_the_rank(signals: set[int], rank: int) -> None:
    while signal.sigwaitinfo(signals).si_pid != rank:
        pass
    os._exit(0)
