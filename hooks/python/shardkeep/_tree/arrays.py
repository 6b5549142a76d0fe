"""NumPy's values, and those of torch's tensors that are made of several plain ones."""

import base64
import io
from typing import Any

import numpy as np
import torch

from shardkeep._tree import leaves

_VIEWS: dict[str, type] = {"matrix": np.matrix, "recarray": np.recarray}


def to_npy(value: Any) -> str:
    """For an array that no tensor can stand for. It holds no objects."""
    stream = io.BytesIO()
    np.save(stream, value, allow_pickle=False)
    return base64.b64encode(stream.getvalue()).decode()


def from_npy(text: str) -> Any:
    return np.load(io.BytesIO(base64.b64decode(text)), allow_pickle=False)


def of_objects(items: list[Any], shape: list[int]) -> Any:
    return np.fromiter(items, object, len(items)).reshape(shape)


def subclass_parts(array: Any) -> list[Any]:
    """Empty unless it is of a class of NumPy's that behaves otherwise than a plain array."""
    if isinstance(array, np.ma.MaskedArray):
        masked: Any = np.ma.array(array)  # the constant `masked` has no fill value
        return ["masked", masked.data, masked.mask, masked.fill_value, array.hardmask]
    return [type(array).__name__, np.asarray(array)] if type(array) in _VIEWS.values() else []


def subclass_of(name: str, data: Any, *rest: Any) -> Any:
    if name in _VIEWS:
        return data.view(_VIEWS[name])
    mask, fill_value, is_hard = rest
    mask = mask if isinstance(mask, np.ndarray) else np.ma.nomask
    return np.ma.array(data, mask=mask, fill_value=fill_value, hard_mask=is_hard)


def sparse_parts(tensor: torch.Tensor) -> dict[str, torch.Tensor]:
    if tensor.is_sparse:
        return {"indices": tensor._indices(), "values": tensor._values()}
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        starts, indices = tensor.crow_indices(), tensor.col_indices()
    elif tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        starts, indices = tensor.ccol_indices(), tensor.row_indices()
    else:
        return {}
    return {"starts": starts, "indices": indices, "values": tensor.values()}


def sparse_of(parts: list[torch.Tensor], node: dict[str, Any], has_values: bool) -> torch.Tensor:
    *indices, values = parts
    if "layout" not in node:
        options = {"is_coalesced": node["coalesced"], "check_invariants": has_values}
        return torch.sparse_coo_tensor(indices[0], values, node["shape"], **options)
    layout = leaves.find_in_torch(torch.layout, node["layout"])
    return torch.sparse_compressed_tensor(
        indices[0], indices[1], values, node["shape"], layout=layout, check_invariants=has_values
    )


def quantized_parts(tensor: torch.Tensor) -> list[Any]:
    if tensor.qscheme() == torch.per_tensor_affine:
        return [tensor.int_repr(), tensor.q_scale(), tensor.q_zero_point()]
    scales, zeros = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
    return [tensor.int_repr(), scales, zeros, tensor.q_per_channel_axis()]


def quantized_of(parts: list[Any]) -> torch.Tensor:
    if len(parts) == 3:
        return torch._make_per_tensor_quantized_tensor(*parts)
    return torch._make_per_channel_quantized_tensor(*parts)
