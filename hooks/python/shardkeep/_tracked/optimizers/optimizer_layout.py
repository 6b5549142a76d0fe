"""What an optimizer steps, under the names of the models' weights."""

import functools
from collections.abc import Hashable

import torch
from torch.nn.parameter import is_lazy

from shardkeep._engines import deepspeed, dtensor
from shardkeep._engines.own import own_weight
from shardkeep._engines.pieces import Stepped
from shardkeep._engines.registry import is_held
from shardkeep._engines.weights import Weight
from shardkeep._tracked.models.model import TrackedModel
from shardkeep._tree import Context
from shardkeep._tree.leaves import name_in_torch
from shardkeep.errors import RefusedError

# Starts the key of a parameter that is in no tracked model, and so is saved with its optimizer.
UNNAMED = "#"


class Layout:
    def __init__(
        self,
        name: str,
        optimizer: torch.optim.Optimizer,
        engine: deepspeed.Stepper | None,
        models: list[TrackedModel],
        is_one_of_several: bool = False,
    ) -> None:
        packed = {id(one.tensor): one for model in models for one in model.look().stepped()}
        self.groups = (engine and engine.groups) or [
            [packed.get(id(p)) or Stepped(p, id(p)) for p in group["params"]]
            for group in optimizer.param_groups
        ]
        self.stepped = list({id(one.tensor): one for g in self.groups for one in g}.values())
        self.flat_shards = [one for one in self.stepped if one.is_sharded]
        own = {id(one.tensor): w for one in self.stepped if (w := own_weight(one.tensor))}
        self.owned = {identity: w for identity, w in own.items() if w.has_owners}
        self.elsewhere = {identity for identity, w in own.items() if w.is_elsewhere}
        self.replicas_differ = any(w.replicas_differ for w in own.values())
        self.has_sharded_dtensors = any(dtensor.is_sharded(one.tensor) for one in self.stepped)
        self.identities = [id(one.tensor) for one in self.stepped]
        # An engine may gather into the others at any time, which moves nothing that is saved.
        self.described = [one.tensor for one in self.stepped if one.is_master or not one.slots]
        self.keys: dict[Hashable, str] = {}  # by the weight's identity
        self.weights: dict[Hashable, Weight] = {}  # of the models that have any of them
        self.frozen_keys: set[str] = set()
        self.models = self._find_models(models)
        # Other optimizers, here or on other ranks, have the rest of its state.
        of_split = (model.structure.is_split for model in self.models or models)
        self.is_split = is_one_of_several or (
            any(of_split) and bool(self.models or not self.stepped)
        )
        self._name_weights()
        named = {self.keys[id(one)]: one for one in self.whole_tensors() if id(one) in self.keys}
        keys = {id(tensor): key for key, tensor in named.items()}
        self.context = Context(optimizer, True, keys, named)
        self.state_context = Context(optimizer, False, keys, named)  # of one parameter's state
        for one in self.stepped:
            is_hidden = one.weight != id(one.tensor) or is_held(one.tensor)
            if is_hidden and any(self.keys[w].startswith(UNNAMED) for w in one.weights):
                raise RefusedError(
                    f"'{name}' steps weights that an engine holds for a model that is not "
                    "tracked; track that model with it"
                )

    @functools.cached_property
    def group_keys(self) -> list[list[str]]:
        return [[self.keys[w] for one in group for w in one.weights] for group in self.groups]

    def whole_tensors(self) -> list[torch.Tensor]:
        """Those that it steps in their own shapes."""
        return [one.tensor for one in self.stepped if not one.slots and not is_lazy(one.tensor)]

    def key_in(self, model: TrackedModel, key: str) -> str:
        """Of a weight. It starts with the model's name if the optimizer spans several."""
        name = model.structure.stored_name(key)
        return (
            f"{model.name}/{name}" if any(one.name != model.name for one in self.models) else name
        )

    def dtypes(self) -> str | dict[str, list[str]]:
        """That of all that it steps, or else the keys for each."""
        with torch._C.DisableTorchFunction():  # whose check takes longer than the reads
            dtypes = [one.dtype for one in self.stepped]
        if len(set(dtypes)) == 1:
            return name_in_torch(dtypes[0])
        keys: dict[str, list[str]] = {}
        for one, dtype in zip(self.stepped, dtypes, strict=True):
            keys.setdefault(name_in_torch(dtype), []).extend(
                map(self.keys.__getitem__, one.weights)
            )
        return keys

    def shards(self) -> str:
        """A text that tells this rank's shards from those of other layouts."""
        texts = []
        for one in self.stepped:
            if one.slots:
                runs = (f"{s.shard and s.shard.flat_begin}+{s.count}@{s.offset}" for s in one.slots)
                texts.append(f"[{' '.join(runs)}]")
            elif id(one.tensor) in self.owned:
                texts.append("elsewhere" if id(one.tensor) in self.elsewhere else "owned")
            elif shard := dtensor.shard_of(self.keys[one.weight], one.tensor):
                texts.append(
                    f"{list(shard.offsets or ())}{list(dtensor.local_of(one.tensor).shape)}"
                )
        return " ".join(texts)

    def _find_models(self, models: list[TrackedModel]) -> list[TrackedModel]:
        """Those that have the weights."""
        wanted = {weight for one in self.stepped for weight in one.weights}
        found: list[TrackedModel] = []
        named: set[Hashable] = set()
        for model in models:
            mine = wanted & model.structure.first_keys.keys()
            if mine - named:
                # A model that has all that earlier ones have, such as their parent, replaces them.
                found = [model] if mine >= named else [*found, model]
                named |= mine
        return found

    def _name_weights(self) -> None:
        wanted = {weight for one in self.stepped for weight in one.weights}
        for number, group in enumerate(self.groups):
            for index, one in enumerate(group):
                self.keys.update(dict.fromkeys(one.weights, f"{UNNAMED}{number}.{index}"))
        for model in reversed(self.models):
            for identity, key in model.structure.first_keys.items():
                weight = self.weights[identity] = model.structure.weights[key]
                if identity in wanted:
                    self.keys[identity] = self.key_in(model, key)
                if not weight.tensor().requires_grad:
                    self.frozen_keys.add(self.key_in(model, key))
