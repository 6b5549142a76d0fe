"""What the training loop changes in its sampler, as when it weighs samples by their loss.

A replay of the epoch cannot make such changes again, so these attributes are read at every step.
They show by differing while the loop has a batch, when the sampler itself is at rest.
"""

import time

from shardkeep._frameworks.data.samplers import SamplerState, State, as_state

# A sampler that takes longer to read is searched for them only in that share of the time.
_FREE_SECONDS = 0.001
_SHARE_OF_TIME = 0.01


class Feedback:
    def __init__(self, sampler: SamplerState) -> None:
        self._sampler = sampler
        self._keys: set[str] = set()
        self._at_batch: tuple[dict[str, bytes], int] | None = None  # with the steps before it
        self._spent = self._next_search = 0.0

    def note_batch(self, steps: int, is_last: bool) -> None:
        """Before the loop gets it."""
        self._at_batch = None
        if self._sampler and (is_last or time.monotonic() >= self._next_search):
            self._at_batch = self._read_all(), steps

    def read(self, steps: int) -> State:
        if self._at_batch and steps > self._at_batch[1] + 1:
            self._at_batch = None  # the loop has gone on to other data
        if not self._at_batch:
            return as_state(self._sampler.read(self._keys)) if self._keys else {}
        (before, steps_before), now = self._at_batch, self._read_all()
        self._keys.update(key for key, text in now.items() if text != before.get(key))
        if steps > steps_before:
            pause = self._spent / _SHARE_OF_TIME if self._spent > _FREE_SECONDS else 0
            self._spent, self._next_search = 0, max(self._next_search, time.monotonic() + pause)
        return as_state({key: text for key, text in now.items() if key in self._keys})

    def restore(self, state: State | None) -> None:
        self._at_batch = None
        if state:
            self._keys.update(state)
            self._sampler.load_state_dict(state, resets_others=False)

    def _read_all(self) -> dict[str, bytes]:
        began = time.thread_time()
        texts = self._sampler.read()
        self._spent += time.thread_time() - began
        return texts
