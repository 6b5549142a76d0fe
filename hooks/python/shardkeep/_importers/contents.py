"""What a reader finds in a source, and how each object is described to core."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from shardkeep import _tree
from shardkeep._core.description import Description
from shardkeep._ffi.abi import Flag, Kind, Spread
from shardkeep._tracked.export.layout import Folder, Layout
from shardkeep._tracked.import_notes import Notes, without_adapter_name
from shardkeep.errors import Error

_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_DDP_PREFIX = "module."
_BITSANDBYTES_STATE = "__bnb_optimizer_quant_state__"
_SAMPLED_ELEMENTS = 16
_MODEL_CONFIGS = ["config.json", "generation_config.json"]
_ADAPTER_CONFIG = "adapter_config.json"


@dataclass
class Model:
    state: dict[str, Any]
    notes: Notes = field(default_factory=Notes)
    without_frozen: bool = False
    configs: dict[str, str] = field(default_factory=dict)  # for an export, by file name

    @classmethod
    def of(cls, state: Mapping[str, Any], without_frozen: bool = False) -> "Model":
        """From a state_dict(), perhaps of a wrapper."""
        bare = dict(zip(bare_keys(state), state.values(), strict=True))
        return cls(bare, Notes(adapter=_lacks_peft_base(bare)), without_frozen)

    def read_configs(self, folder: Path) -> None:
        """Those that a Hugging Face library has saved beside it."""
        names = [_ADAPTER_CONFIG] if (folder / _ADAPTER_CONFIG).is_file() else _MODEL_CONFIGS
        for path in filter(Path.is_file, map(folder.joinpath, names)):
            try:
                self.configs[path.name] = path.read_bytes().decode()
            except UnicodeDecodeError:
                raise Error(f"{path} is not UTF-8") from None

    @property
    def lacks_frozen(self) -> bool:
        return self.without_frozen or self.notes.adapter

    def describe(self, name: str) -> Description:
        flags = Flag.WITHOUT_FROZEN if self.lacks_frozen else 0
        description = Description(name, Kind.MODEL, flags=flags)
        tensors = {key: value for key, value in self.state.items() if is_weight(key, value)}
        first_keys: dict[Hashable, str] = {}
        for key, value in self.state.items():
            if key not in tensors:
                _add_tree(description, f"{name}/{key}", value)
            elif (first := first_keys.setdefault(_memory_of(key, value), key)) == key:
                _add_tensor(description, f"{name}/{key}", value)
            else:
                description.add_alias(f"{name}/{key}", f"{name}/{first}")
        self.notes.equal = _find_equal({key: tensors[key] for key in first_keys.values()})
        self.notes.add_to(description)
        if self.configs:
            self._layout(name).add_to(description)
        return description

    def _layout(self, name: str) -> Layout:
        if _ADAPTER_CONFIG not in self.configs:
            return Layout(name, [Folder(configs=self.configs)])
        if not _lacks_peft_base(self.state):
            return Layout(name, refusal="its adapter is in the files that were imported with it")
        tensors = [(without_adapter_name(key), f"{name}/{key}") for key in self.state]
        return Layout(name, [Folder("adapter_model", self.configs, tensors=tensors)])


@dataclass
class Optimizer:
    groups: list[dict[str, Any]]  # with keys in "params"
    states: dict[str, Any]
    notes: Notes = field(default_factory=Notes)
    masters: dict[str, torch.Tensor] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)  # beside its groups

    @classmethod
    def of(cls, state: Mapping[str, Any], models: Iterable[Model]) -> "Optimizer":
        """From a state_dict() with the parameters' names or numbers for keys."""
        groups = state["param_groups"]
        given = [key for group in groups for key in group["params"]]
        names = given
        if not all(isinstance(key, str) for key in given):
            names = _declared_names(groups, models)
        keys = dict(zip(map(str, given), bare_keys(names) or map(str, given), strict=True))
        # DCP makes strings of the numbers.
        stored = {str(key): value for key, value in state.get("state", {}).items()}
        settings: dict[str, Any] = {
            "state": {key: value for key, value in stored.items() if key not in keys},
            "extra": {key: state[key] for key in state if key not in ("state", "param_groups")},
        }
        return cls(
            [group | {"params": [keys[str(key)] for key in group["params"]]} for group in groups],
            {key: as_kept(stored.get(old, {})) for old, key in keys.items()},
            Notes(positional=not names),
            settings={key: value for key, value in settings.items() if value},
        )

    def count_steps(self) -> int | None:
        holders = [one for one in (*self.states.values(), *self.groups) if isinstance(one, dict)]
        return max((int(one["step"]) for one in holders if "step" in one), default=None)

    def describe(self, name: str) -> Description:
        description = Description(name, Kind.OPTIMIZER)
        groups = [{k: v for k, v in group.items() if k != "param_names"} for group in self.groups]
        _add_tree(description, name, {"class": None, "param_groups": groups} | self.settings)
        for key, state in self.states.items():
            _add_tree(description, f"{name}/{key}", state)
        for key, master in self.masters.items():
            _add_tensor(description, f"{name}/{key}/@master", master)
        self.notes.add_to(description)
        return description


@dataclass
class Other:
    state: Any
    notes: Notes = field(default_factory=Notes)
    is_per_rank: bool = False

    def describe(self, name: str) -> Description:
        description = Description(name, Kind.OTHER, flags=Flag.PER_RANK if self.is_per_rank else 0)
        spread = Spread.PRIVATE if self.is_per_rank else Spread.REPLICATED
        _add_tree(description, name, self.state, spread)
        self.notes.add_to(description)
        return description


@dataclass
class Contents:
    objects: dict[str, Model | Optimizer | Other] = field(default_factory=dict)
    step: int | None = None
    attached: list[Path] = field(default_factory=list)  # files and folders to copy as they are
    is_one_file: bool = False  # as its framework's scripts expect

    def models(self) -> list[Model]:
        return [one for one in self.objects.values() if isinstance(one, Model)]


def as_kept(state: Any) -> Any:
    """One parameter's state as its optimizer keeps it. bitsandbytes' state_dict() nests it."""
    if not isinstance(state, dict) or _BITSANDBYTES_STATE not in state:
        return state
    rest = {key: value for key, value in state.items() if key != _BITSANDBYTES_STATE}
    return rest | state[_BITSANDBYTES_STATE]


def is_weight(key: str, value: object) -> bool:
    """Otherwise it is a module's extra state."""
    return isinstance(value, torch.Tensor) and not key.endswith("_extra_state")


def bare_keys(keys: Iterable[str]) -> list[str]:
    bare = [".".join(part for part in key.split(".") if part not in _WRAPPERS) for key in keys]
    if all(key.startswith(_DDP_PREFIX) for key in bare):
        return [key.removeprefix(_DDP_PREFIX) for key in bare]
    return bare


def _declared_names(groups: list[dict[str, Any]], models: Iterable[Model]) -> list[str]:
    """torch keeps any names that it is given, so they count only if they are a model's."""
    names = bare_keys(name for group in groups for name in group.get("param_names", ()))
    is_complete = len(set(names)) == sum(len(group["params"]) for group in groups)
    return names if is_complete and any(one.state.keys() >= set(names) for one in models) else []


def _lacks_peft_base(keys: Iterable[str]) -> bool:
    def holders(part: str) -> set[str]:
        return {k.partition(part)[0] for k in keys if k.startswith("base_model.") and part in k}

    return bool(holders(".lora_") - holders(".base_layer."))


def _memory_of(key: str, tensor: torch.Tensor) -> Hashable:
    if not _is_plain(tensor) or tensor.is_sparse or tensor.numel() == 0:
        return key
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _find_equal(tensors: dict[str, torch.Tensor]) -> list[list[str]]:
    """DCP and FSDP store a tied weight under each name. Only the live model can say which are."""
    alike: dict[Hashable, list[list[str]]] = {}
    for key, tensor in tensors.items():
        flat = tensor.reshape(-1)
        sample = _bytes_of(flat[:: max(len(flat) // _SAMPLED_ELEMENTS, 1)]).numpy().tobytes()
        groups = alike.setdefault((tensor.dtype, tensor.shape, sample), [])
        for group in groups:
            if torch.equal(_bytes_of(tensors[group[0]]), _bytes_of(tensor)):
                group.append(key)
                break
        else:
            groups.append([key])
    return [group for groups in alike.values() for group in groups if len(group) > 1]


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().reshape(-1).unsqueeze(1).view(torch.uint8)


def _is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter)


def _add_tensor(
    description: Description, name: str, tensor: torch.Tensor, spread: Spread = Spread.REPLICATED
) -> None:
    if not _is_plain(tensor):
        raise Error(f"{name} is a {type(tensor).__name__}, of which a file may hold only a part")
    description.add_tensor(name, tensor, spread)


def _add_tree(
    description: Description, name: str, value: Any, spread: Spread = Spread.REPLICATED
) -> None:
    encoded = _tree.encode(value, name, lambda key, one: _add_tensor(description, key, one, spread))
    description.add_value(name, encoded, spread)
