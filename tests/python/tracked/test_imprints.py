"""What lets a mark skip its walk: it must miss no change, hold nothing, and read nothing freed."""

import random
import sys
import weakref
from collections import defaultdict

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed import tensor as dt
from torch.distributed.device_mesh import init_device_mesh

from ranks import run
from shardkeep._core.spans import Spans
from shardkeep._ffi.abi import Kind
from shardkeep._tracked.changes import imprint, marks
from shardkeep._tracked.changes.imprint import Imprint, words_of_dicts, words_of_tuple
from shardkeep._tracked.changes.marks import Marks
from shardkeep._tracked.changes.watch import Watch
from shardkeep._tracked.random_streams import ProcessStreams, RandomStates


def assign(view):
    return lambda tensor: setattr(tensor, "data", view(tensor.data))


MOVES = {
    "new data": assign(torch.clone),
    "another offset": assign(lambda t: t.as_strided(t.shape, t.stride(), 1)),
    "fewer rows": assign(lambda t: t[:2]),
    "a narrower dtype": assign(lambda t: t.as_strided((4, 2), (2, 1)).view(torch.float32)),
    "a transposition": assign(torch.t),
    "freed storage": lambda t: t.untyped_storage().resize_(0),
    "regrown storage": lambda t: t.untyped_storage().resize_(1 << 20),
    "set_": lambda t: t.set_(torch.zeros_like(t)),
    "a swap": lambda t: torch.utils.swap_tensors(t, torch.zeros_like(t)),
}
REARRANGEMENTS = {
    "another shape": assign(lambda t: t.view(2, 8)),
    "another dtype": assign(lambda t: t.view(torch.int64)),
    "a conjugate": assign(torch.conj),
    "a negation": assign(torch._neg_view),
}


def square():
    return torch.zeros(17, dtype=torch.complex64)[:16].view(4, 4).data


@pytest.mark.parametrize("exact", [False, True])
def test_an_imprint_fits_until_a_tensor_moves(exact):
    for name, change in (MOVES | (REARRANGEMENTS if exact else {})).items():
        tensors = torch.ones(3), None, square(), nn.Parameter(torch.ones(2))
        known = Imprint.of(tensors, exact=exact)
        tensors[2].add_(1)
        assert known.fits(tuple(iter(tensors))), name
        change(tensors[2])
        assert not known.fits(tensors), name


def test_an_imprint_fits_only_the_same_objects_at_the_chosen_places():
    first, second = torch.ones(3), torch.ones(3)
    known = Imprint.of((first, 1, second), [0, 2])
    assert known.fits((first, 2, second))
    for others in ((second, 1, first), (first, 1, second.detach()), (first, 1, 2), (first, 1)):
        assert not known.fits(others)


def test_tensors_that_do_not_lie_plainly_get_no_imprint():
    assert Imprint.of((torch.eye(2).to_sparse(),)) is None
    assert Imprint.of((torch.ones((1,) * 6),), exact=True) is None


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="its dicts have no tags")
def test_an_imprint_of_dicts_fits_until_one_has_another_value():
    changes = [
        lambda state: state["a"].update(moment=torch.ones(1)),
        lambda state: state["b"].update(more=1),
        lambda state: state["b"].pop("step"),
        lambda state: state.update(a=dict(state["a"])),
        lambda state: state["c"],
        defaultdict.clear,
    ]
    for change in changes:
        state = defaultdict(dict, a={"moment": torch.ones(1)}, b={"step": torch.ones(1)})
        known = words_of_dicts(state)
        state["b"]["step"] += 1
        assert known.are_unchanged(0)
        change(state)
        assert not known.are_unchanged(0)


def assert_as_a_walk(watch, tensors):
    assert watch.spans(tuple(tensors), tensors.copy)[:3] == Spans.of(tensors)[:3]


def test_a_watch_gives_what_a_walk_would_whatever_is_done_to_the_tensors():
    def script(_):
        mesh, draws = init_device_mesh("cpu", (1,)), random.Random(0)

        def fresh():
            tensor = torch.zeros(draws.choice([0, 4, 100_000]), 2)
            if draws.random() < 0.5:
                return tensor
            return dt.DTensor.from_local(tensor, mesh, [dt.Shard(0)]).detach()

        def shard(index):
            return getattr(tensors[index], "_local_tensor", tensors[index])

        def free(index):
            shard(index).untyped_storage().resize_(0)
            assert_as_a_walk(watch, tensors)
            tensors[index] = fresh()

        changes = [
            lambda index: tensors[index].add_(1),
            lambda index: shard(index).add_(1),
            lambda index: setattr(shard(index), "data", shard(index).clone()),
            lambda index: setattr(shard(index), "data", shard(index).double()),
            lambda index: tensors.__setitem__(index, fresh()),
            lambda index: torch.utils.swap_tensors(shard(index), shard(index).clone()),
            free,
        ]
        watch, tensors = Watch(), [fresh() for _ in range(5)]
        for _ in range(300):
            draws.choice(changes)(draws.randrange(len(tensors)))
            for _ in range(draws.randrange(3)):
                assert_as_a_walk(watch, tensors)

    run(1, script)


def test_a_mark_is_repeated_with_new_versions_only_while_nothing_has_moved(monkeypatch):
    sent = []
    monkeypatch.setattr(marks, "_add", lambda *_: sent.append(own.result.version))
    holders, watch, own = (torch.ones(2), torch.ones(3)), Watch(), Marks("model", Kind.MODEL)
    for _ in range(2):
        assert not own.repeat(0, holders)
        own.send(0, watch.spans(holders, lambda: list(holders)))
    own.expect_same(holders, words_of_tuple(holders), watch)
    holders[1].add_(1)
    assert own.repeat(0, holders)
    assert sent == [0, 0, 1]
    assert not own.repeat(0, (*holders,)[::-1])
    holders[0].data = torch.ones(2)
    assert not own.repeat(0, holders)


def test_a_watch_walks_once_and_keeps_no_memory_alive():
    with torch.inference_mode():
        tensors = [torch.ones(2)]
    tensors.append(torch.ones(2))
    watch, walks = Watch(), []
    for writes in range(3):
        spans = watch.spans(tuple(tensors), lambda: walks.append(None) or tensors.copy())
        assert (spans.version, len(walks)) == (writes, 1)
        tensors[1].add_(1)
    del spans
    memory = weakref.ref(tensors.pop().untyped_storage())
    assert memory() is None


def test_a_watch_walks_each_time_for_tensors_that_its_holders_do_not_hold():
    watch, holders = Watch(), (torch.ones(2),)
    for _ in range(3):
        hidden = [torch.ones(2)]
        assert watch.spans(holders, hidden.copy).held[0] is hidden[0]


def test_without_the_probe_a_watch_walks_each_time(monkeypatch):
    monkeypatch.setattr(imprint, "_probe", lambda: None)
    watch, tensors = Watch(), [torch.ones(2)]
    for _ in range(3):
        tensors[0].add_(1)
        assert_as_a_walk(watch, tensors)
    assert not watch.is_steady
    assert words_of_dicts({}) is None


def test_the_probe_is_not_misled_by_a_scripts_modes():
    plain = imprint._probe()
    with torch.inference_mode(), torch.device("meta"):
        assert str(imprint._probe.__wrapped__()) == str(plain)


def test_the_global_streams_are_read_again_after_any_draw_and_only_then():
    def script(_):
        streams = ProcessStreams(None)
        changes = [
            *[random.random, lambda: random.gauss(0, 1), lambda: random.gauss(0, 1)],
            *[np.random.rand, np.random.randn, np.random.randn],
            *[lambda: random.seed(1), lambda: np.random.seed(1), lambda: torch.rand(1)],
            lambda: np.random.get_bit_generator().random_raw(),
            lambda: np.random.set_bit_generator(np.random.MT19937(2)),
        ]
        for change in [*changes, lambda: np.random.set_bit_generator(np.random.PCG64(3)), *changes]:
            streams.state_dict()
            change()
            np.testing.assert_equal(*map(as_arrays, (streams, RandomStates(RandomStates.GLOBAL))))
        before = streams.state_dict()
        assert all(streams.state_dict()[key] is before[key] for key in ("python", "numpy"))

    def as_arrays(streams):
        state = streams.state_dict()
        return state | {"torch": state["torch"].numpy()}

    run(1, script)


def test_the_probe_finds_the_same_whatever_is_left_in_freed_memory():
    dice, litter, found = random.Random(0), [], set()
    for _ in range(500):
        tensors = [torch.zeros([2] * dice.randrange(7)) for _ in range(dice.randrange(9))]
        litter.append([tensors, bytes([dice.randrange(256)]) * dice.randrange(500, 900)])
        if len(litter) > 20:
            del litter[dice.randrange(20)]
        found.add(repr(imprint._find_offsets()))
    assert len(found) == 1
