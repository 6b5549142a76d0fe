"""Leaves the weights of a hook's `save_pretrained` to core, which writes them from all ranks.

An order takes the place of their file until the hook is over.
"""

import functools
import inspect
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

from torch import nn
from torch.nn.parameter import is_lazy

from shardkeep._compat.patching import patch
from shardkeep._engines.dtensor import locals_of
from shardkeep._ffi.abi import ORDER_START
from shardkeep._tracked.changes.samples import samples_of, signature_of
from shardkeep._tracked.export import adapters
from shardkeep._unwrap.model import WholeModel
from shardkeep.errors import RefusedError

Result = TypeVar("Result")

_METHODS = {
    "transformers": "transformers.modeling_utils:PreTrainedModel.save_pretrained",
    "diffusers": "diffusers.models.modeling_utils:ModelMixin.save_pretrained",
    "peft": "peft.peft_model:PeftModel.save_pretrained",
}
_ONE_FILE_BYTES = 1 << 52

_current: ContextVar["Orders | None"] = ContextVar("orders", default=None)


class Orders:
    """Those of the hook that is running."""

    def __init__(self) -> None:
        self.paths: list[Path] = []
        self._draft = Path()
        self._at_start: dict[WholeModel, object] = {}
        self._ordered: set[WholeModel] = set()

    def run(self, hook: Callable[[], Result], wholes: Iterable[WholeModel], draft: str) -> Result:
        self._draft, token = Path(draft), _current.set(self)
        try:
            for whole in wholes:
                for library in whole.tracked.layouts.libraries:
                    _intercept(library)
                    self._at_start[whole] = _glance(whole)
            result = hook()
            if changed := [one for one in self._ordered if not self._is_unchanged(one)]:
                raise RefusedError(
                    f"a save hook has changed '{changed[0].tracked.name}' after its "
                    "save_pretrained(), whose weights are written only afterwards. Set "
                    "checkpoint.joint_files = false"
                )
            return result
        finally:
            _current.reset(token)
            self.paths, self._at_start, self._ordered = [], {}, set()

    def place(self, module: nn.Module, args: Any, kwargs: Any) -> bool:
        """For a call of its `save_pretrained`. False if that has to run."""
        whole = next((one for one in self._at_start if module in _modules_of(one)), None)
        request = whole and _read_request(module, args, kwargs)
        if not (whole and request and request[0].is_relative_to(self._draft)):
            return False
        folder, max_file_bytes = request
        path, layout = _modules_of(whole)[module], whole.tracked.export_layout()
        layout = layout.submodules.get(path) if layout and path else layout
        is_plain = not (whole.is_edited or whole.tracked.structure.is_split)
        is_plain = is_plain and self._is_unchanged(whole)
        if not (is_plain and layout and layout.is_written_from_pieces):
            return False
        if layout.adapted and not adapters.is_one_file_of_peft(module, layout.folders[0]):
            return False
        order = {"object": layout.object, "submodule": path, "max_file_bytes": max_file_bytes}
        order["is_adapter"] = bool(layout.adapted)
        file = folder / f"{layout.folders[0].weights}.safetensors"
        if not _leave(file, ORDER_START + json.dumps(order)):
            return False
        self.paths.append(file)
        self._ordered.add(whole)
        for name, text in layout.folders[0].configs.items():
            (folder / name).write_text(text, "utf-8")
        if layout.adapted:
            module.create_or_update_model_card(str(folder))  # type: ignore[operator]
        return True

    def _is_unchanged(self, whole: WholeModel) -> bool:
        return _glance(whole) == self._at_start[whole]


def try_to_order(module: nn.Module, args: Any, kwargs: Any) -> bool:
    """For a live, bare module's `save_pretrained`."""
    orders = _current.get()
    return orders is not None and orders.place(module, args, kwargs)


@functools.cache
def _intercept(library: str) -> None:
    def around(original: Any, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return None if try_to_order(module, args, kwargs) else original(module, *args, **kwargs)

    patch(_METHODS[library], around)


def _modules_of(whole: WholeModel) -> dict[nn.Module, str]:
    return {one: prefix[:-1] for prefix, one in whole.tracked.structure.by_prefix.items()}


def _glance(whole: WholeModel) -> object:
    structure = whole.tracked.structure
    held = locals_of([*structure.holders.read(), *(get() for get in structure.buffers.values())])
    tensors = [one for one in held if not is_lazy(one) and one.numel()]
    return list(map(signature_of, tensors)), samples_of(tensors)


def _read_request(module: Any, args: Any, kwargs: Any) -> tuple[Path, int] | None:
    """The folder and the size of a file, if all else is as by default."""
    method = type(module).save_pretrained
    is_known = f"{method.__module__}:{method.__qualname__}" in _METHODS.values()
    if not is_known or vars(module).get("hf_quantizer"):
        return None
    signature = inspect.signature(method)
    given = signature.bind(module, *args, **kwargs).arguments
    given |= given.pop("kwargs", {})
    defaults = {name: one.default for name, one in signature.parameters.items()}
    defaults |= {"safe_serialization": True, "state_dict": None}
    defaults["save_function"] = given.get("save_function")
    size = defaults.get("max_shard_size", _ONE_FILE_BYTES)
    size = given.pop("max_shard_size", size) if "max_shard_size" in defaults else size
    if match := re.fullmatch(r"(\d+)([KMG])B", str(size)):
        size = int(match[1]) * 1000 ** " KMG".index(match[2])
    folder, _ = given.pop("save_directory", None), given.pop("self", None)
    is_usual = all(name in defaults and one is defaults[name] for name, one in given.items())
    if not (folder and is_usual and type(size) is int):
        return None
    return Path(os.path.abspath(folder)), size


def _leave(file: Path, order: str) -> bool:
    """In one step, and never over a file that another rank's hook is writing."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=file.parent) as written:
        written.write(order)
        written.flush()
        try:
            os.link(written.name, file)
        except OSError:
            return False
    return True
