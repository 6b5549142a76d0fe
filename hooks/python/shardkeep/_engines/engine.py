"""The protocol by which an engine tells Shardkeep how it holds a model."""

from collections.abc import Hashable
from typing import ClassVar, TypeVar

import torch
from torch import nn

from shardkeep._engines.pieces import Piece, Stepped
from shardkeep._engines.weights import Weight

Self = TypeVar("Self", bound="Engine")


class Engine:
    """How one engine holds one model. Subclass it, and pass the class to `register_engine`.

    A simple engine needs only `mark` and `weight`. No method may issue a collective, and all but
    those for a load may run on another thread, beside a forward or a backward. Shardkeep makes a
    new instance whenever the model's modules or parameters have changed.

    Args:
        name: The name that the model is tracked under, for messages.
        modules: All of the model's modules, with their wrappers.

    Example:
        class Sliced(Engine):
            mark = "slice_of"

            def weight(self, module, name, parameter):
                if hasattr(parameter, "slice_of"):
                    return FlatWeight(parameter, *parameter.slice_of)
    """

    mark: ClassVar[str | None] = None
    """An attribute that the engine sets on each parameter that it takes over in place."""
    packages: ClassVar[tuple[str, ...]] = ()
    """Its Python packages or modules, whose hooks and objects whole copies of a model leave out."""
    attributes: ClassVar[tuple[str, ...]] = ()
    """How the attributes that it sets on modules begin. Whole copies leave those out too."""

    distributed_type: str = "dtensor"
    """Chooses the strategy. That of the default takes shards of any layout."""
    is_sharded: bool = True
    """Whether some of the weights, or of their optimizer's state, are on only some ranks."""
    hides_weights: bool = True
    """Whether the modules' own `state_dict()` would gather, or give the wrong shapes."""
    runs_in_modules: bool = True
    """Whether a forward of the bare model, without its wrappers, still involves the engine."""
    packs_weights: bool = False
    """Whether whole weights are views of one buffer, all of which `torch.save` would write."""

    def __init__(self, name: str, modules: list[nn.Module]) -> None:
        pass

    @classmethod
    def find(cls: type[Self], name: str, modules: list[nn.Module]) -> Self | None:
        """An instance if the engine holds any of these. By default, if a parameter has `mark`.

        Args:
            name: The name that the model is tracked under.
            modules: All of the model's modules, with their wrappers.

        Example:
            @classmethod
            def find(cls, name, modules):
                if any(isinstance(one, Wrapper) for one in modules):
                    return cls(name, modules)
        """
        parameters = (one for module in modules for one in list(module._parameters.values()))
        return cls(name, modules) if cls.mark and any(map(cls.holds, parameters)) else None

    @classmethod
    def find_around(cls, name: str, module: nn.Module) -> list[nn.Module]:
        """The wrappers that the script has left off a model. It runs once, so it may be slow.

        Args:
            name: The name that the model is tracked under.
            module: What the script has given to `track`.

        Example:
            @classmethod
            def find_around(cls, name, module):
                return [one for one in Wrapper.all if one.module is module]
        """
        return []

    @classmethod
    def holds(cls, parameter: object) -> bool:
        """Whether it is the engine's stand-in for a weight, and so means nothing by itself.

        Args:
            parameter: One of a module's parameters, or None.

        Example:
            @classmethod
            def holds(cls, parameter):
                return isinstance(parameter, SlicedParameter)
        """
        return cls.mark is not None and hasattr(parameter, cls.mark)

    def weight_names(self, module: nn.Module, names: list[str]) -> list[str]:
        """Those of a bare module's weights, given those of its parameters.

        Args:
            module: The bare module.
            names: The names of its own parameters.

        Example:
            def weight_names(self, module, names):
                return list(module.packed) if "flat" in names else names
        """
        return names

    def weight(self, module: nn.Module, name: str, parameter: torch.Tensor | None) -> Weight | None:
        """One of a bare module's weights, or None if the engine does not hold it.

        Args:
            module: The bare module.
            name: One of its `weight_names`.
            parameter: Its parameter of that name, if it has one.

        Example:
            def weight(self, module, name, parameter):
                if self.holds(parameter):
                    return FlatWeight(parameter, *parameter.slice_of)
        """
        return None

    def flat_tensors(self) -> list[Stepped]:
        """Those with several weights in them, which an optimizer may step in their place.

        Example:
            def flat_tensors(self):
                return [Stepped(self.flat, slots=self.slots, size=self.flat.numel())]
        """
        return []

    def is_current(self) -> bool:
        """False once the engine has changed in a way that the modules do not show.

        Example:
            def is_current(self):
                return self.wrapper.flat is self.flat
        """
        return True

    def is_accumulating(self) -> bool:
        """Whether it has gradients, unseen in the parameters, that no step has used.

        Example:
            def is_accumulating(self):
                return self.wrapper.backwards_since_step > 0
        """
        return False

    def gradients(self) -> list[torch.Tensor]:
        """Any that show a backward on a rank whose own shards get none.

        Example:
            def gradients(self):
                return [] if self.flat.grad is None else [self.flat.grad]
        """
        return []

    def compute_dtype(self) -> torch.dtype | None:
        """The type that it casts weights and inputs to for a forward, if any.

        Example:
            def compute_dtype(self):
                return torch.bfloat16
        """
        return None

    def buffer_dtypes(self) -> dict[str, torch.dtype]:
        """The types that buffers had before the engine cast them, by key.

        Example:
            def buffer_dtypes(self):
                return {"norm.running_mean": torch.float32}
        """
        return {}

    def adapt_copy(self, module: nn.Module) -> None:
        """Changes a module of a whole copy, so that it can run on one rank alone.

        Args:
            module: Each of the copy's modules in turn.

        Example:
            def adapt_copy(self, module):
                module.process_group = None
        """

    def masters(self) -> dict[Hashable, Piece]:
        """Its wider copies of the weights, by `Weight.identity`.

        Example:
            def masters(self):
                return {slot.weight: slot.piece(self.fp32) for slot in self.slots}
        """
        return {}

    def follow(self, weights: dict[Hashable, Piece]) -> None:
        """Gives its own copies of these weights their new values.

        Args:
            weights: This rank's new pieces, by `Weight.identity`.

        Example:
            def follow(self, weights):
                for identity, master in self.masters().items():
                    if identity in weights:
                        master.local.copy_(master.share_of(weights[identity]))
        """

    def after_read(self) -> None:
        """A load has written into the shards.

        Example:
            def after_read(self):
                self.wrapper.offload_shards()
        """

    def after_load(self, is_stale: bool) -> None:
        """The shards have new values, on all ranks. If `is_stale`, drop what it has gathered.

        Args:
            is_stale: Whether the strategy says that gathered weights are out of date.

        Example:
            def after_load(self, is_stale):
                if is_stale:
                    self.wrapper.reshard()
        """
