"""How an older transformers ties, renames and builds what a model's folder holds."""

import copy
import re
import sys
import threading
from collections.abc import Callable, Collection, Iterable
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from shardkeep._compat import older_names, versions
from shardkeep._compat.internals import known_internals

_FEATURE = "from_pretrained's renaming"


def made(model: nn.Module) -> bool:
    """Whether it is a model of transformers 4."""
    modeling = sys.modules.get("transformers.modeling_utils")
    return isinstance(model, getattr(modeling, "PreTrainedModel", ())) and older_names.has(_FEATURE)


def tied_embeddings(model: Any) -> dict[str, str]:
    """The head's key, with that of its source. A stage may have placeholders for either."""
    if not getattr(model.config, "tie_word_embeddings", False):
        return {}
    paths = {module: path for path, module in model.named_modules()}
    head = paths.get(model.get_output_embeddings())
    source = head and paths.get(model.get_input_embeddings())
    return {f"{head}.weight": f"{source}.weight"} if source else {}


def left_out(model: nn.Module, keys: Iterable[str], place: Callable[[str], object]) -> list[str]:
    """The keys that a save omits. Those with the same `place` have one tensor."""
    patterns = [
        f"{path}.{pattern}" if path else pattern
        for path, module in model.named_modules()
        for name in ("_tied_weights_keys", "_dynamic_tied_weights_keys")
        for pattern in getattr(module, name, None) or ()
    ]
    if not patterns:
        return []
    keys = sorted(keys)
    declared = dict.fromkeys(filter(re.compile("|".join(patterns)).search, keys))
    # If all of a tensor's keys are declared, the last one stays.
    kept = {place(key): key for key in (*declared, *(k for k in keys if k not in declared))}
    return [key for key in declared if kept[place(key)] != key]


def amend_config(config: dict[str, Any]) -> None:
    """As save_pretrained() does, given the members that version 5 would write."""
    config.pop("_attn_implementation_autoset", None)
    if versions.is_before(versions.of("transformers"), "4.56"):
        config["torch_dtype"] = config.pop("dtype")


def as_saved(model: Any, state: dict[str, Any]) -> dict[str, Any]:
    """Under the keys that save_pretrained() gives its tensors."""
    # Each is a pattern for the start of a stored key, whose groups only look ahead.
    starts = {new: old.lstrip("^").partition("(")[0] for old, new in _moves_of(model).items()}

    def stored(key: str) -> str:
        new = next((one for one in starts if one in key), None)
        return key if new is None else key.replace(new, starts[new])

    return dict(model._fix_state_dict_keys_on_save({stored(k): one for k, one in state.items()}))


def match_keys(twin: Any, stored: Collection[str]) -> tuple[dict[str, str], list[str]]:
    """The stored key for each of the model's, and those that are no part of it."""
    prefix = twin.base_model_prefix
    was_within = bool(prefix) and any(key.startswith(prefix) for key in stored)
    is_within = bool(prefix) and hasattr(twin, prefix)
    with known_internals(_FEATURE):
        renamed = twin._get_key_renaming_mapping(
            list(stored), _moves_of(twin), was_within > is_within, is_within > was_within
        )
    own = twin.state_dict().keys()
    # Old folders have buffers that are now computed.
    known = own | dict(twin.named_buffers()).keys()
    ignored = [r"rotary_emb\.inv_freq", *(twin._keys_to_ignore_on_load_unexpected or ())]
    unknown = (key for key in stored if renamed.get(key) not in known)
    return (
        {key: source for source, key in renamed.items() if key in own},
        sorted(key for key in unknown if not re.search("|".join(ignored), renamed.get(key, key))),
    )


def join_account(twin: Any, missing: Any, unknown: Any, unfit: Any, _: Any, errors: Any) -> Any:
    """Of a load, which version 5.0 gives in parts."""
    unknown = twin._adjust_missing_and_unexpected_keys(missing, unknown)[1]
    return SimpleNamespace(unexpected_keys=unknown, mismatched_keys=unfit, conversion_errors=errors)


def compute_constants(twin: Any) -> None:
    """Only its constructor makes them, so that runs again, with no memory for parameters."""

    def to_meta(_module: object, _name: str, one: nn.Parameter) -> nn.Parameter | None:
        is_new = threading.get_ident() == thread and not one.is_meta
        return nn.Parameter(one.to("meta"), one.requires_grad) if is_new else None

    thread = threading.get_ident()
    hook = register_module_parameter_registration_hook(to_meta)  # type: ignore[arg-type]
    with hook, torch.random.fork_rng(devices=[]), torch.device("cpu"):
        built = type(twin)(copy.deepcopy(twin.config))
    for module, other in zip(twin.modules(), built.modules(), strict=True):
        for key in module._non_persistent_buffers_set:
            if (old := module._buffers.get(key)) is not None:
                module._buffers[key] = other._buffers[key].to(old.dtype)


def _moves_of(model: Any) -> dict[str, str]:
    """Some models with vision have moved their modules since their folders were published."""
    families = getattr(sys.modules["transformers.modeling_utils"], "VLMS", ())
    names = [kind.__name__.lower() for kind in type(model).__mro__]
    has_moved = any(family in name for family in families for name in names)
    return dict(model._checkpoint_conversion_mapping) if has_moved else {}
