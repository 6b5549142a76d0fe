"""The folders of Accelerate's save_state and of transformers' Trainer, on any engine."""

import fnmatch
import itertools
import re
from pathlib import Path
from typing import Any

import numpy as np

from shardkeep._core.names import numbered
from shardkeep._importers import converted, dcp, deepspeed, nesting, weights
from shardkeep._importers.contents import Contents, Model, Optimizer, Other
from shardkeep._importers.reading import Reading, read_json
from shardkeep._tracked.import_notes import Notes
from shardkeep.errors import Error

_TRAINER_STATE = "trainer_state.json"
_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_DATA_POSITIONS = ("sampler*.bin", "dl_state_dict*.bin")
_DEEPSPEED_AIDS = ("latest", "zero_to_*.py")
# Any of these that is not read belongs to an object whose predecessors are missing.
_NUMBERED_STATE = re.compile(
    r"(pytorch_model(_fsdp)?|model|optimizer|scheduler|custom_checkpoint)_\d+"
    r"(\.bin|\.pkl|\.safetensors)?"
)


class _Folder:
    """Notes what has been read, since all else is copied."""

    def __init__(self, path: Path, reading: Reading) -> None:
        self.path, self.reading = path, reading
        self.contents = Contents()
        self._unread = {entry.name for entry in path.iterdir()}
        if own := sorted(path.glob("*_rank[0-9]*.bin")):
            raise Error(
                f"{own[0]} holds one rank's own shards, which only a job of the same layout can "
                "read; load it there and save with FULL_STATE_DICT or SHARDED_STATE_DICT"
            )

    def take(self, *names: str) -> Path | None:
        name = next((name for name in names if name in self._unread), None)
        if name is None:
            return None
        self._unread.remove(name)
        return self.path / name

    def take_all(self, *patterns: str) -> list[Path]:
        names = sorted(name for one in patterns for name in fnmatch.filter(self._unread, one))
        self._unread.difference_update(names)
        return [self.path / name for name in names]

    def add_fsdp_model(self, index: int) -> bool:
        path = self.take(
            f"{numbered('pytorch_model_fsdp', index)}.bin", f"pytorch_model_fsdp_{index}"
        )
        if path:
            self.contents.objects[numbered("model", index)] = Model.of(self._load(path, "model"))
        return path is not None

    def add_engine(self, tag: Path, index: int) -> None:
        found = deepspeed.read(tag, self.reading)
        objects = self.contents.objects
        for kind, one in found.objects.items():
            # A model that is only evaluated has no optimizer, and takes no number from them.
            names = (numbered(kind, n) for n in itertools.count(index if kind == "model" else 0))
            objects[next(name for name in names if name not in objects)] = one
        if self.contents.step is None and "optimizer" in found.objects:
            self.contents.step = found.step
        self.take(tag.name)
        self.take_all(*_DEEPSPEED_AIDS)

    def add_optimizer(self, index: int) -> bool:
        name = numbered("optimizer", index)
        path = self.take(f"{name}.bin", f"{name}.pt", f"optimizer_{index}")
        if path:
            state = self._load(path, "optimizer")
            self.contents.objects[name] = nesting.read_optimizer(state, self.contents.models())
        return path is not None

    def add_other(self, name: str, file: str) -> bool:
        if path := self.take(file):
            self.contents.objects[name] = Other(self.reading.load(path))
        return path is not None

    def add_streams(self, ranks: list[Path], keys: tuple[str, str, str], gpu_key: str) -> None:
        """`keys` are those of Python's, NumPy's and torch's stream."""
        if len(ranks) > 1:
            self.reading.warn(
                f"the RNG state of its {len(ranks)} ranks is left out, so each rank goes on from "
                "the script's seed. No action is needed unless a resume must be exact"
            )
        elif ranks:
            stored = self.reading.load(ranks[0])
            streams = dict(zip(("python", "numpy", "torch"), map(stored.get, keys), strict=True))
            generator = np.random.RandomState()
            generator.set_state(streams["numpy"])
            streams["numpy"] = generator.get_state(legacy=False)
            if (gpu := stored.get(gpu_key)) is not None:
                streams["cuda"] = gpu[0] if isinstance(gpu, list) else gpu
            self.contents.objects["@random"] = Other(streams, is_per_rank=True)

    def finish(self) -> Contents:
        self.add_other("@scaler", "scaler.pt")
        for path in self.take_all(*_DATA_POSITIONS):
            self.reading.warn(
                f"{path.name} is left out, so that dataloader starts afresh. To go on "
                "within the epoch, call skip_first_batches"
            )
        if stray := sorted(filter(_NUMBERED_STATE.fullmatch, self._unread)):
            raise Error(
                f"{self.path} has {stray[0]}, but lacks the one before it or has the same object "
                "in another form too"
            )
        if not any(isinstance(one, Optimizer) for one in self.contents.objects.values()):
            self.reading.warn(
                "the source has no optimizer state, so load the result with only=['model']"
            )
        self.contents.attached = [self.path / name for name in sorted(self._unread)]
        return self.contents

    def _load(self, path: Path, key: str) -> Any:
        return dcp.read_tree(path, self.reading)[key] if path.is_dir() else self.reading.load(path)


def read_accelerate(path: Path, reading: Reading) -> Contents:
    folder = _Folder(path, reading)
    for index in itertools.count():
        if not _add_accelerate_model(folder, index):
            break
    if not folder.contents.models():
        _add_models_of_hooks(folder)
    for add in (
        folder.add_optimizer,
        lambda n: folder.add_other(numbered("scheduler", n), f"{numbered('scheduler', n)}.bin"),
        lambda n: folder.add_other(numbered("custom", n), f"custom_checkpoint_{n}.pkl"),
    ):
        for index in itertools.count():
            if not add(index):
                break

    ranks = folder.take_all("random_states_*.pkl")
    if ranks:
        # One file tells nothing, since many scripts save on the main process alone.
        count = len(ranks) if len(ranks) > 1 else None
        counters = {"step": reading.load(ranks[0]).get("step", 0), "ranks": count}
        folder.contents.objects["@accelerator"] = Other(counters)
    else:
        reading.warn(
            "the source has no random_states_0.pkl, so its save may not have finished. "
            "Take an older one if in doubt"
        )
    keys = ("random_state", "numpy_random_seed", "torch_manual_seed")
    folder.add_streams(ranks, keys, "torch_cuda_manual_seed")
    return folder.finish()


def read_trainer(path: Path, reading: Reading) -> Contents:
    """Its weights under their standard names are also copied, as our own Trainer keeps them."""
    folder = _Folder(path, reading)
    if not (path / _TRAINER_STATE).is_file():
        raise Error(
            f"{path / _TRAINER_STATE} is missing, so the save did not finish; import an earlier "
            "checkpoint"
        )
    folder.contents.step = int(read_json(path / _TRAINER_STATE)["global_step"])
    if tags := [*path.glob("latest"), *path.glob("global_step*")]:
        folder.add_engine(deepspeed.find_tag(path) if tags[0].is_file() else tags[0], 0)
    elif not folder.add_fsdp_model(0):
        found = weights.find(path, "model.safetensors", "pytorch_model.bin", *_ADAPTER_FILES)
        if found is None:
            raise Error(f"{path} has no model.safetensors, nor weights in any other form")
        state = weights.read(found, reading)
        if found.name not in _ADAPTER_FILES:
            state = converted.as_live(path, state, reading)
        folder.contents.objects["model"] = Model.of(state)
    if (path / "adapter_config.json").exists():
        folder.contents.models()[0].notes.adapter = True
    folder.contents.models()[0].read_configs(path)
    folder.add_optimizer(0)
    folder.add_other("scheduler", "scheduler.pt")
    folder.add_streams(folder.take_all("rng_state*.pth"), ("python", "numpy", "cpu"), "cuda")
    return folder.finish()


def _add_accelerate_model(folder: _Folder, index: int) -> bool:
    name, tag = numbered("model", index), numbered("pytorch_model", index)
    if (folder.path / tag).is_dir():
        folder.add_engine(folder.path / tag, index)
    elif not folder.add_fsdp_model(index):
        path = folder.take(f"{name}.safetensors", f"{tag}.bin")
        if path is None:
            return False
        folder.contents.objects[name] = Model.of(weights.read(path, folder.reading))
    return True


def _add_models_of_hooks(folder: _Folder) -> None:
    """Save hooks write the weights in a form of their own, and take them from Accelerate."""
    files = [
        path
        for pattern in ("*.safetensors", "*/*.safetensors", "*/*.bin", "*weights.bin", "*model.bin")
        for path in folder.path.glob(pattern)
    ]
    if not files:
        raise Error(f"{folder.path} has no model.safetensors, nor weights in any other form")
    for index in range(len({path.parent for path in files})):
        folder.contents.objects[numbered("model", index)] = Model({}, Notes(by_hooks=True))
    folder.reading.warn(
        f"the weights are only in files that a save hook wrote, such as "
        f"{min(files).relative_to(folder.path)}. These are copied, for the script's load hook, "
        "so keep that hook"
    )
