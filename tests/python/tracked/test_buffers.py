"""The copies of buffers that each mark keeps. A patched `_devices` makes the CPU pass for a GPU."""

import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

import shardkeep
import stand_in
from ranks import Signal, error_of, run
from shardkeep._ffi import devices, dtypes
from shardkeep._tracked.models import buffers
from training import Job, Net, assert_same

LARGE = 50_000
SETTLED = 20  # marks, after which the next twelve look at no samples


class Operations(TorchDispatchMode):
    """The sizes of the results of those that a GPU would launch."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if not function.is_view:
            self.sizes.append(result.numel())
        return result


class Model:
    def __init__(self, dtypes=None, **live):
        self.live, self._dtypes, self._copies = live, dtypes or {}, buffers.BufferCopies()

    def mark(self, times=1):
        getters = {key: lambda key=key: self.live[key] for key in self.live}
        return [self._copies.take(getters, self._dtypes) for _ in range(times)][-1]


def saved(kept):
    return kept.unpack("model", is_saved=True)


@pytest.fixture
def on_gpu(monkeypatch):
    monkeypatch.setattr(devices, "number_of", lambda tensor: 1)


def test_small_buffers_take_one_operation_for_each_dtype_and_come_back_as_they_were(on_gpu):
    live = {f"mean{index}": torch.randn(index, 2) for index in range(30)}
    live |= {f"count{index}": torch.tensor(index) for index in range(30)}
    live |= {"alone": torch.ones(3, dtype=torch.bool), "tied": live["mean7"]}
    model, expected = Model(**live), {key: buffer.clone() for key, buffer in live.items()}
    with Operations() as operations:
        kept = model.mark()
    assert len(operations.sizes) == 3
    for buffer in live.values():
        buffer.zero_()
    copies = saved(kept)
    assert_same(copies, expected)
    assert copies["tied"] is copies["mean7"]


def test_copies_have_the_values_of_odd_buffers_and_the_dtypes_that_are_saved():
    live = {
        "strided": torch.randn(4, 6).T[::2],
        "conjugate": torch.randn(3, dtype=torch.complex64).conj(),
        "trained": torch.ones(2, requires_grad=True),
        "narrow": torch.randn(3).bfloat16(),
        "large": torch.randn(LARGE).bfloat16(),
    }
    wide = dict.fromkeys(("narrow", "large"), torch.float32)
    expected = {key: buffer.to(wide.get(key)) for key, buffer in live.items()}
    assert_same(saved(Model(wide, **live).mark(2)), expected)


def test_buffers_of_every_dtype_are_packed_also_under_autocast():
    live = {
        f"{dtype} {size}": torch.randint(2, (size, 16), dtype=torch.uint8).view(dtype)
        for dtype in dtypes.NAMES
        for size in (1, 2)
    }
    with torch.autocast("cpu"):
        kept = Model(**live).mark()
    assert_same(saved(kept), live)


def test_a_large_buffer_on_a_gpu_is_neither_copied_nor_waited_for_at_each_mark(on_gpu, monkeypatch):
    model = Model({"mask": torch.float64}, mask=torch.ones(LARGE), table=torch.zeros(LARGE))
    model.mark(SETTLED)
    waits, to_bytes = [], buffers.to_bytes
    monkeypatch.setattr(buffers, "to_bytes", lambda some: waits.append(some) or to_bytes(some))
    with Operations() as operations:
        earlier = model.mark(5)
    assert (operations.sizes, waits) == ([2 * buffers.SAMPLE_BYTES] * 5, [])
    model.live["table"][LARGE // 3] = 1
    assert [saved(kept)["table"].sum() for kept in (earlier, model.mark())] == [0, 1]


@pytest.mark.parametrize("device", [0, 1])
@pytest.mark.parametrize("quiet_marks", [1, SETTLED])
def test_a_large_buffer_that_is_edited_through_data_is_saved_as_it_was_at_the_mark(
    device, quiet_marks, monkeypatch
):
    monkeypatch.setattr(devices, "number_of", lambda tensor: device)
    model = Model(queue=torch.zeros(LARGE))
    model.mark(quiet_marks)
    model.live["queue"].data.add_(1)
    assert (saved(model.mark())["queue"] == 1).all()
    model.live["queue"].data.add_(1)
    kept = model.mark()
    model.live["queue"].data.add_(1)
    assert (saved(kept)["queue"] == 2).all()


@pytest.mark.parametrize("quiet_marks", [1, 18])
def test_a_sparse_edit_of_a_large_buffer_on_a_gpu_is_saved(on_gpu, quiet_marks):
    model = Model(bank=torch.zeros(1000, 64))
    for _ in range(quiet_marks):
        model.mark()
    model.live["bank"].data[11] = 1
    assert saved(model.mark())["bank"].sum() == 64


@pytest.mark.parametrize("device", [0, 1])
def test_a_first_rewrite_through_data_after_the_mark_leaves_the_copy_right(device, monkeypatch):
    monkeypatch.setattr(devices, "number_of", lambda tensor: device)
    model = Model(queue=torch.zeros(LARGE))
    kept = model.mark(SETTLED)
    model.live["queue"].data.add_(1)
    assert (saved(kept)["queue"] == 0).all()


def test_a_value_that_is_lost_is_an_error_once(on_gpu):
    model = Model(queue=torch.zeros(LARGE))
    model.mark(SETTLED)
    marks = []
    for _ in range(2):
        model.live["queue"].data.add_(1)
        marks.append(model.mark())
        model.live["queue"].data.add_(1)
        if len(marks) == 1:
            assert "model/queue was changed through .data" in error_of(saved, marks[0])
    assert (saved(marks[1])["queue"] == 3).all()


def test_a_mark_in_time_catches_a_buffer_that_has_begun_to_change(on_gpu):
    model = Model(queue=torch.zeros(LARGE))
    model.mark(SETTLED)
    for _ in range(SETTLED):
        model.live["queue"].data.add_(1)
        kept = model.mark()
    model.live["queue"].data.zero_()
    assert (saved(kept)["queue"] == SETTLED).all()


def test_each_ranks_large_buffer_comes_back_after_a_lone_save_on_gpus():
    class Masked(Net):
        def __init__(self):
            super().__init__()
            self.norm = torch.nn.BatchNorm1d(5)
            self.register_buffer("large", torch.zeros(LARGE))

        def forward(self, x):
            return super().forward(self.norm(x))

    def script(rank):
        job = Job("ddp", Masked, broadcast_buffers=False)
        with job.keeper() as keeper:
            job.train(SETTLED)
            job.bare.large.data.add_(rank + 1)
            job.step()
            at_mark = {name: buffer.clone() for name, buffer in job.bare.named_buffers()}
            if rank == 0:
                keeper.save()
            dist.barrier()
            job.bare.large.zero_()
            keeper.load()
            assert_same(dict(job.bare.named_buffers()), at_mark)

    run(2, script, place=stand_in.gpus())
    assert (shardkeep.read("checkpoints")["model/large"] == 1).all()


def test_the_copies_of_a_changing_buffer_leave_a_save_less_of_the_pool():
    def resident_mib():
        """Without the libraries' code, of which kernels map different amounts."""
        text = Path("/proc/self/smaps").read_text()
        maps = re.findall(r"^\w+-\w+ (.*)\n(?:.*\n)*?Rss: +(\d+)", text, re.M)
        return sum(int(kib) for place, kib in maps if ".so" not in place) >> 10

    def rank_main(rank):
        model = torch.nn.Linear(2, 2)
        model.register_buffer("queue", torch.ones(32 << 18))
        with shardkeep.Keeper({"checkpoint": {"pool_mib": 100, "snapshot": "lazy"}}) as keeper:
            before = resident_mib()
            keeper.track(model=model)
            for _ in range(3):
                model.queue += 1
                keeper.mark()
            path = keeper.save().wait()
            return resident_mib() - before, shardkeep.read(path)["model/queue"].unique().tolist()

    ((extra, values),) = run(1, rank_main)
    assert values == [4]
    assert extra < 100 + 16  # three marks hold 96 MiB, and a whole snapshot would add 32


def test_a_changing_buffer_that_is_larger_than_the_pool_is_copied_to_a_file():
    def anonymous_mib():
        status = Path("/proc/self/status").read_text()
        return int(status.partition("RssAnon:")[2].split()[0]) >> 10

    def rank_main(rank):
        model = torch.nn.Linear(2, 2)
        model.register_buffer("queue", torch.ones(96 << 18))
        with shardkeep.Keeper({"checkpoint": {"pool_mib": 16}}) as keeper:
            before = anonymous_mib()
            keeper.track(model=model)
            for _ in range(3):
                model.queue += rank + 1
                keeper.mark()
            if rank == 0:
                moved.wait()
                keeper.save("saved").wait()
            else:
                model.queue += 100
                moved.set()
            dist.barrier()
            extra = anonymous_mib() - before
            keeper.load("saved")
            return extra, model.queue.unique().tolist()

    moved = Signal()
    for rank, (extra, values) in enumerate(run(2, rank_main)):
        assert values == [4 + 3 * rank]
        assert extra < 48


@pytest.mark.parametrize("first_edit", [0, SETTLED])
def test_a_few_rows_that_are_written_through_data_are_saved(first_edit):
    def rank_main(rank):
        model = torch.nn.Linear(2, 2)
        model.register_buffer("bank", torch.zeros(LARGE))
        with shardkeep.Keeper() as keeper:
            keeper.track(model=model)
            for mark in range(first_edit + 3):
                if mark >= first_edit:
                    model.bank.data[1000 + mark] = rank + 1
                keeper.mark()
            keeper.save("saved").wait() if rank == 0 else None
            dist.barrier()
            model.bank.zero_()
            keeper.load("saved")
            return model.bank.sum().item()

    assert run(2, rank_main) == [3, 6]
