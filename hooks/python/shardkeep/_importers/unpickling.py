"""Reads pickles without running their code, unless the user has allowed that."""

import dataclasses
import enum
import io
import pickle
import re
import types
import warnings
import zipfile
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import torch
from torch.distributed.checkpoint import filesystem, metadata

from shardkeep.errors import Error


class Record(types.SimpleNamespace):
    """Stands in for a class of DeepSpeed's that only holds numbers, so that none is imported."""


_ZeroStage = enum.IntEnum("_ZeroStage", "disabled optimizer_states gradients weights", start=0)


def _member(holder: Any, name: str) -> Any:
    """Stands in for getattr, with which some versions of Python pickle an enum's members."""
    if not isinstance(holder, enum.EnumMeta):
        raise pickle.UnpicklingError("it calls GLOBAL builtins.getattr on what is no enum")
    return holder[name]


def _allowed_with_weights() -> list[Any]:
    array, scalar = np.empty(0).__reduce__()[0], np.float64().__reduce__()[0]
    return [
        (Record, "deepspeed.runtime.fp16.loss_scaler.LossScaler"),
        (Record, "deepspeed.runtime.fp16.loss_scaler.DynamicLossScaler"),
        (Record, "deepspeed.utils.tensor_fragment.fragment_address"),
        (_ZeroStage, "deepspeed.runtime.zero.config.ZeroStageEnum"),
        (_member, "builtins.getattr"),
        # NumPy's numbers, under their names in version 1 and in version 2.
        *((array, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")),
        *((scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
        np.ndarray,
        np.dtype,
        *{type(np.dtype(code)) for code in "?bhilBHILefdFD"},
    ]


def _allowed_in_metadata() -> dict[str, Any]:
    classes = [
        one
        for one in (*vars(metadata).values(), filesystem._StorageInfo)
        if dataclasses.is_dataclass(one) or isinstance(one, enum.EnumMeta)
    ]
    return {
        **{f"{one.__module__}.{one.__name__}": one for one in classes},
        **{str(one): one for one in vars(torch).values() if isinstance(one, torch.dtype)},
        "builtins.getattr": _member,
        "torch.Size": torch.Size,
        "torch.serialization._get_layout": torch.serialization._get_layout,
        "pathlib.PosixPath": PurePosixPath,
        "pathlib._local.PosixPath": PurePosixPath,
    }


_WITH_WEIGHTS = _allowed_with_weights()
_IN_METADATA = _allowed_in_metadata()


def load(file: Path | io.BytesIO, label: str, allow_pickle: bool) -> Any:
    """Of what torch.save wrote."""
    try:
        try:
            with torch.serialization.safe_globals(_WITH_WEIGHTS):
                return _torch_load(file, weights_only=True)
        except pickle.UnpicklingError as refusal:
            if allow_pickle:
                return _torch_load(file, weights_only=False)
            if named := re.search(r"GLOBAL (\S+)", str(refusal)):
                raise _needs_trust(label, named[1]) from None
            raise Error(
                f"{label} is damaged, or is a pickle that weights_only cannot read. If it is whole "
                "and you trust it, pass --allow-pickle"
            ) from None
    except Error:
        raise
    except Exception as error:
        raise unreadable(label, error) from error


def load_dcp_metadata(path: Path, allow_pickle: bool) -> metadata.Metadata:
    """weights_only cannot read it, for its pickle protocol."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if allow_pickle:
                return super().find_class(module, name)
            if f"{module}.{name}" in _IN_METADATA:
                return _IN_METADATA[f"{module}.{name}"]
            raise _needs_trust(str(path), f"{module}.{name}")

    try:
        with path.open("rb") as file:
            result = Unpickler(file).load()
    except Error:
        raise
    except Exception as error:
        raise unreadable(str(path), error) from error
    if not isinstance(result, metadata.Metadata):
        raise Error(f"{path} holds a {type(result).__name__}, and not DCP's metadata")
    return result


def _torch_load(file: Path | io.BytesIO, weights_only: bool) -> Any:
    if isinstance(file, io.BytesIO):
        file.seek(0)
    can_be_mapped = isinstance(file, Path) and zipfile.is_zipfile(file)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # its advice is about arguments that the user cannot give
        return torch.load(file, map_location="cpu", mmap=can_be_mapped, weights_only=weights_only)


def _needs_trust(label: str, name: str) -> Error:
    return Error(
        f"{label} is a pickle that calls {name}, which could run any code. If you trust it, pass "
        "--allow-pickle"
    )


def unreadable(label: str, error: Exception) -> Error:
    reason = f"{type(error).__name__}: {str(error).partition('. ')[0]}"
    if isinstance(error, ImportError | AttributeError):
        return Error(f"{label} needs code that is not installed here ({reason})")
    return Error(f"{label} cannot be read, and may be cut short or damaged ({reason})")
