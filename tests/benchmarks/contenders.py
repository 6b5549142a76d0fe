"""The ways to save a workload. `save` returns something with done() and result(), as a future."""

import os
import time
from concurrent.futures import Future
from types import SimpleNamespace

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import staging
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

import shardkeep
import shardkeep.dcp


def finished():
    future = Future()
    future.set_result(None)
    return future


class Contender:
    hook_seconds = (0, 0)  # what it added before and after the optimizer's last step

    def __init__(self, workload):
        self.workload = workload


class Shardkeep(Contender):
    def __init__(self, workload, **checkpoint):
        super().__init__(workload)
        self._times = {}
        # Or the fence's wait for the backward would count as the save's.
        workload.optimizer.register_step_pre_hook(lambda *_: workload.settle())
        self._clock("began")
        self.keeper = shardkeep.Keeper({"checkpoint": checkpoint})
        self.keeper.track(model=workload.model, optimizer=workload.optimizer)
        self._clock("ended")

    @property
    def hook_seconds(self):
        return [self._times[hook, "ended"] - self._times[hook, "began"] for hook in ("pre", "post")]

    def save(self, path):
        saving = self.keeper.save(path)
        return SimpleNamespace(done=saving.done, result=saving.wait)

    def load(self, path):
        self.keeper.load(path)

    def _clock(self, edge):
        """An optimizer runs its hooks in the order of their registration."""
        times, optimizer = self._times, self.workload.optimizer
        optimizer.register_step_pre_hook(
            lambda *_: times.__setitem__(("pre", edge), time.perf_counter())
        )
        optimizer.register_step_post_hook(
            lambda *_: times.__setitem__(("post", edge), time.perf_counter())
        )


class Dcp(Contender):
    """With cached plans. More threads than a rank's one made it no faster."""

    module = dcp

    def __init__(self, workload):
        super().__init__(workload)
        self._group = self._new_group()

    def save(self, path):
        self.module.save(self._state(), **self._options(path))
        return finished()

    def load(self, path):
        """In place, so with no set_state_dict()."""
        self.module.load(self._state(), checkpoint_id=path, process_group=self._group)

    def _new_group(self):
        return dist.new_group(backend="gloo")

    def _state(self):
        weights, state = get_state_dict(self.workload.model, self.workload.optimizer)
        return {"model": weights, "optimizer": state}

    def _storage_writer(self, path):
        return dcp.FileSystemWriter(path)

    def _options(self, path):
        return {
            "storage_writer": self._storage_writer(path),
            "planner": dcp.DefaultSavePlanner(enable_plan_caching=True),
            "process_group": self._group,
        }


class DcpAsync(Dcp):
    """With its defaults."""

    def save(self, path):
        return self.module.async_save(self._state(), checkpoint_id=path, process_group=self._group)


class DcpStaged(Dcp):
    """Copies in the background, into memory that it uses again. The next step waits for that."""

    def __init__(self, workload):
        super().__init__(workload)
        self._stager = self._new_stager()
        workload.optimizer.register_step_pre_hook(self._wait_for_copy)

    def save(self, path):
        # That of torch 2.11 breaks on its second use. That of 2.16 is known to work.
        if torch.__version__ < "2.16":
            self._stager = self._new_stager()
        saving = dcp.async_save(self._state(), async_stager=self._stager, **self._options(path))
        return saving.upload_completion

    def _new_stager(self):
        on_gpu = self.workload.on_gpu
        return staging.DefaultStager(
            staging.StagingOptions(
                use_pinned_memory=on_gpu,
                use_shared_memory=False,
                use_async_staging=True,
                use_non_blocking_copy=on_gpu,
            )
        )

    def _wait_for_copy(self, *_):
        began = time.perf_counter()
        self._stager.synchronize_staging()
        self.hook_seconds = time.perf_counter() - began, 0


class ShardkeepDcp(Dcp):
    """The same script with the other import, and so with no group of its own."""

    module = shardkeep.dcp

    def _new_group(self):
        return None


class ShardkeepDcpAsync(ShardkeepDcp, DcpAsync):
    pass


class Gather(Contender):
    _WHOLE = StateDictOptions(full_state_dict=True, cpu_offload=True)

    def save(self, path):
        state = get_state_dict(self.workload.model, self.workload.optimizer, options=self._WHOLE)
        if dist.get_rank() == 0:
            path.mkdir()
            with open(path / "state.pt", "wb") as file:
                torch.save(state, file)
                file.flush()
                os.fsync(file.fileno())
        return finished()

    def load(self, path):
        weights, state = torch.load(path / "state.pt", mmap=True)
        set_state_dict(
            self.workload.model,
            self.workload.optimizer,
            model_state_dict=weights,
            optim_state_dict=state,
            options=StateDictOptions(full_state_dict=True),
        )


class Raw(Contender):
    """The bytes alone, from and to the host's memory, in one file for each rank."""

    def save(self, path):
        path.mkdir(exist_ok=True)
        with open(path / str(dist.get_rank()), "wb") as file:
            file.writelines(self.workload.twin())
            file.flush()
            os.fsync(file.fileno())
        return finished()

    def load(self, path):
        with open(path / str(dist.get_rank()), "rb") as file:
            for tensor in self.workload.state():
                on_host = torch.empty_like(tensor, device="cpu") if tensor.is_cuda else tensor
                file.readinto(on_host.reshape(-1).numpy())
                tensor.copy_(on_host)
