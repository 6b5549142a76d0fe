"""What the tests of each source to import share."""

import contextlib
import io
import json
import os
from pathlib import Path

import bitsandbytes
import torch
from torch import nn

from ranks import manifest_of
from shardkeep._importers import command


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(7, 7), nn.Linear(7, 7)
        self.right.weight = self.left.weight

    def forward(self, x):
        return self.right(self.left(x).tanh()).tanh()


class Awkward(nn.Module):
    """With frozen weights amid the others, tied ones, two of one shape, and a buffer."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(5, 7)
        self.frozen = nn.Linear(7, 7).requires_grad_(False)
        self.pair = Pair()
        self.head = nn.Linear(7, 1)
        self.register_buffer("shift", torch.randn(7))

    def forward(self, x):
        return self.head(self.pair(self.frozen(self.first(x).tanh()) + self.shift.to(x)))


def import_(source, out="out", *options, status=0):
    """The command's report, without the seconds that it takes to start."""
    request = command.parse(["import", str(source), str(out), "--json", *options])
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert command.run(request) == status, printed.getvalue()
    return json.loads(printed.getvalue())


def refusal(source, *options, status=1):
    error = import_(source, "out", *options, status=status)["error"]
    assert not Path("out").exists()
    assert not list(Path().glob("_shardkeep*"))
    return error


def values_in(checkpoint):
    manifest = manifest_of(checkpoint)
    return {one["name"]: one["value"] for one in manifest["values"]}


def cut(path):
    os.truncate(path, path.stat().st_size // 2)


class MakesFolder:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def assert_needs_the_flag(source):
    error = refusal(source)
    assert "mkdir" in error
    assert "--allow-pickle" in error
    assert not Path("unpickled").exists()
    import_(source, "out", "--allow-pickle")
    assert Path("unpickled").exists()


def save_plainly(job, **more):
    state = {"model": job.model.state_dict(), "optimizer": job.optimizer.state_dict()}
    torch.save(state | more, "source.pt")


def eight_bit_adam(parameters, **options):
    return bitsandbytes.optim.Adam8bit(parameters, min_8bit_size=8, **options)
