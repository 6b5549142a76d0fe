"""One rank's part in training a model of GPT-2's shape, with AdamW under FSDP2."""

import ctypes
import time
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

VOCABULARY, CONTEXT, HEADS = 50257, 1024, 12


@dataclass(frozen=True)
class Setting:
    device: str = "cpu"
    layers: int = 12
    width: int = 768
    batch: tuple[int, int] = (1, 32)  # for each rank
    adapter_rank: int = 0  # if not 0, only LoRA's weights train


class Block(nn.Module):
    def __init__(self, width, adapter_rank):
        super().__init__()
        self.norm_1, self.norm_2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attend, self.merge = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.widen, self.narrow = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        if adapter_rank:
            self.lora_a = nn.Linear(width, adapter_rank, bias=False)
            self.lora_b = nn.Linear(adapter_rank, 3 * width, bias=False)

    def forward(self, x):
        normed = self.norm_1(x)
        packed = self.attend(normed)
        if hasattr(self, "lora_a"):
            packed = packed + self.lora_b(self.lora_a(normed))
        heads = packed.unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        return x + self.narrow(functional.gelu(self.widen(self.norm_2(x))))


class Gpt2(nn.Module):
    def __init__(self, setting):
        super().__init__()
        width = setting.width
        self.tokens, self.places = nn.Embedding(VOCABULARY, width), nn.Embedding(CONTEXT, width)
        self.blocks = nn.Sequential(
            *(Block(width, setting.adapter_rank) for _ in range(setting.layers))
        )
        self.norm = nn.LayerNorm(width)

    def forward(self, tokens):
        x = self.blocks(self.tokens(tokens) + self.places.weight[: tokens.shape[1]])
        logits = functional.linear(self.norm(x), self.tokens.weight)
        return functional.cross_entropy(logits.flatten(0, 1), tokens.roll(-1).flatten())


class Workload:
    def __init__(self, setting):
        self.on_gpu = setting.device == "cuda"
        self.model, self.optimizer = self._build(setting)
        self._trained = self.optimizer.param_groups[0]["params"]
        self._batch = torch.randint(VOCABULARY, setting.batch, device=setting.device)
        self._gradients = [weight.detach().clone() for weight in self._trained]
        # The benchmark's own traffic, apart from training's.
        self._group = dist.new_group(backend="gloo")
        self.advance()
        self._twin = [
            torch.zeros_like(t, device="cpu", pin_memory=self.on_gpu) for t in self.state()
        ]

    def _build(self, setting):
        with torch.device("meta"):
            model = Gpt2(setting)
        for name, weight in model.named_parameters():
            weight.requires_grad_("lora" in name or not setting.adapter_rank)
        mesh = DeviceMesh.from_group(dist.group.WORLD, setting.device)
        for unit in (*model.blocks, model):
            fully_shard(unit, mesh=mesh)
        model.to_empty(device=setting.device)
        torch.manual_seed(dist.get_rank())
        for weight in model.parameters():
            _local(weight).normal_(0, 0.02)
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        return model, torch.optim.AdamW(trained, lr=1e-4, fused=True)

    def state(self):
        """This rank's shards. The weights come first."""
        moments = [
            value for weight in self._trained for value in self.optimizer.state[weight].values()
        ]
        return [_local(tensor) for tensor in (*self.model.parameters(), *moments)]

    def twin(self):
        return [tensor.reshape(-1).numpy() for tensor in self._twin]

    def advance(self):
        """Changes all that training would, without the time of a forward and a backward."""
        for weight, gradient in zip(self._trained, self._gradients, strict=True):
            weight.grad = gradient
        self.optimizer.step()
        self.optimizer.zero_grad()

    def train(self):
        with torch.autocast("cuda", torch.bfloat16, enabled=self.on_gpu):
            loss = self.model(self._batch)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.settle()

    def remember(self):
        """Copies the state into memory that is touched already. Returns the seconds."""
        pairs = list(zip(self._twin, self.state(), strict=True))
        if self.on_gpu:
            return self.time(lambda: [to.copy_(shard, non_blocking=True) for to, shard in pairs])
        spans = [(to.data_ptr(), shard.data_ptr(), shard.nbytes) for to, shard in pairs]
        return self.time(lambda: [ctypes.memmove(*span) for span in spans])

    def forget(self):
        for tensor in self.state():
            tensor.fill_(-1)

    def check(self):
        pairs = zip(self.state(), self._twin, strict=True)
        assert all(torch.equal(now.cpu(), then) for now, then in pairs), (
            "the state has not come back"
        )

    def time(self, action):
        """The seconds that it takes the slowest rank."""
        began = self.start()
        action()
        self.settle()
        return self.most(time.perf_counter() - began)

    def start(self):
        self.settle()
        dist.barrier(self._group)
        return time.perf_counter()

    def most(self, number):
        numbers = torch.tensor(float(number), dtype=torch.float64)
        dist.all_reduce(numbers, dist.ReduceOp.MAX, self._group)
        return numbers.item()

    def settle(self):
        if self.on_gpu:
            torch.cuda.current_stream().synchronize()


class Replicated(Workload):
    """Under DDP."""

    def _build(self, setting):
        torch.manual_seed(0)
        with torch.device(setting.device):
            model = DistributedDataParallel(Gpt2(setting))
        return model, torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)


def _local(tensor):
    return (tensor._local_tensor if isinstance(tensor, DTensor) else tensor).detach()
