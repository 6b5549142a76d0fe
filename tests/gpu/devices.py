"""Every call of the cases that needs a GPU, and what takes its place without one."""

import contextlib
import ctypes
import os
import time

import torch
import torch.distributed as dist

from ranks import take_gpu

_CYCLES_A_SECOND = 2e9
_LAZY_LOADING = 2  # CU_MODULE_LAZY_LOADING
_MORE_THAN_A_QUEUE = 20_000


class Cpu:
    type = "cpu"
    has_streams = False  # as far as Shardkeep can tell

    def __init__(self):
        self._skipped = set()

    def skip(self, what):
        self._skipped.add(what)

    def take_skipped(self):
        skipped, self._skipped = self._skipped, set()
        return sorted(skipped)

    def take(self, rank, ranks):
        """Before the process group is made."""

    def warm_up(self):
        """Starts what is slow to start, which should not count against a case's deadline."""

    def describe(self):
        return "the CPU, with no GPU"

    def delay(self, seconds):
        """Keeps the current stream busy, so that the host runs ahead of it."""

    def note_written(self, tensors, sources=()):
        """After a computation outside an optimizer's step."""

    def expect_background_collectives(self):
        """They are Gloo's, and so never on a GPU."""

    def side_stream(self):
        self.skip("a side stream")
        return contextlib.nullcontext()

    def run_into(self, hazard, tensor):
        """`tensor` is the result of a collective that has just been queued."""
        self.skip(hazard)

    def capture(self, work, meanwhile=lambda: None):
        """Returns what replays `work`, which does not run now."""
        self.skip("a CUDA graph")
        meanwhile()
        return work

    def stamp(self):
        """The time at which the device comes to this place, for `seconds_between`."""
        return time.perf_counter()

    def seconds_between(self, first, second):
        return second - first


class StandIn(Cpu):
    has_streams = True

    def take(self, rank, ranks):
        import stand_in

        self._gpu = stand_in
        stand_in.switch_on(one_queue=os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS") == "1")

    def describe(self):
        return "the stand-in for libcuda, with no GPU"

    def note_written(self, tensors, sources=()):
        self._gpu.produce(tensors, sources)

    def expect_background_collectives(self):
        self._gpu.set_hazard(None)  # it takes every collective for a GPU's

    def run_into(self, hazard, tensor):
        self._gpu.run_into(hazard)

    def capture(self, work, meanwhile=lambda: None):
        with self._gpu.capturing():
            return super().capture(work, meanwhile)


class Cuda(Cpu):
    type = "cuda"
    has_streams = True

    def take(self, rank, ranks):
        take_gpu(rank, ranks)
        self._index = torch.cuda.current_device()
        # The frameworks take it for the number of the GPU, which ranks may share.
        os.environ["LOCAL_RANK"] = str(self._index)

    def warm_up(self):
        square = torch.ones(8, 8, device="cuda")
        dist.all_reduce(square @ square)
        torch.cuda.synchronize()
        mode = ctypes.c_int()
        _call_driver("cuModuleGetLoadingMode", ctypes.byref(mode))
        assert mode.value == _LAZY_LOADING, "CUDA has loaded its kernels in advance"

    def describe(self):
        driver = ctypes.c_int()
        _call_driver("cuDriverGetVersion", ctypes.byref(driver))
        return (
            f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, with CUDA "
            f"{torch.version.cuda}, a driver for {driver.value // 1000}.{driver.value % 1000 // 10}"
            f" and NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}"
        )

    def delay(self, seconds):
        with torch.cuda.device(self._index):  # on other threads GPU 0 is current
            torch.cuda._sleep(int(seconds * _CYCLES_A_SECOND))

    def side_stream(self):
        torch.cuda.synchronize()
        return torch.cuda.stream(torch.cuda.Stream())

    def run_into(self, hazard, tensor):
        _HAZARDS[hazard](tensor)

    def capture(self, work, meanwhile=lambda: None):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            work()
            meanwhile()
        return graph.replay

    def stamp(self):
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def seconds_between(self, first, second):
        second.synchronize()
        return first.elapsed_time(second) / 1000


DEVICES = {"cpu": Cpu, "stand-in": StandIn, "cuda": Cuda}

# A call through PyDLL keeps the GIL, as inductor's launches do. torch's own give it up.
_driver = ctypes.LibraryLoader(ctypes.PyDLL)


def _call_driver(name, *arguments):
    status = getattr(_driver["libcuda.so.1"], name)(*arguments)
    assert status == 0, f"{name} returned {status}"


def _load_kernels(tensor):
    """Nothing else here uses these."""
    tensor.cummin(0)
    tensor.half().atan()


def _fill_the_queue(tensor):
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    address, count = ctypes.c_uint64(tensor.data_ptr()), ctypes.c_size_t(tensor.numel())
    for _ in range(_MORE_THAN_A_QUEUE):
        _call_driver("cuMemsetD32Async", address, 0, count, stream)


def _free_and_pin(_):
    torch.empty(64 << 20, dtype=torch.uint8, device="cuda")  # for the cache to give back
    torch.cuda.empty_cache()
    torch.empty(64 << 20, dtype=torch.uint8, pin_memory=True)


_HAZARDS = {
    "pageable copy": torch.Tensor.cpu,
    "kernel load": _load_kernels,
    "full queue": _fill_the_queue,
    "free": _free_and_pin,
}
