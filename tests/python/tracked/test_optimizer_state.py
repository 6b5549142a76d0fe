"""Each kind of optimizer state, on the same layout and on others."""

import pytest
import torch
from torch import nn

import shardkeep
from ages import needs, since
from ranks import error_of, run
from training import (
    Job,
    assert_near,
    assert_same,
    local,
    stitch,
    train_and_save,
    twin,
    under,
)

ELEMENTWISE = [
    "ASGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "Adamax",
    "NAdam",
    "RAdam",
    "RMSprop",
    pytest.param("Rprop", marks=since("torch", "2.12", "step of Rprop under FSDP2")),
]


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_torchs_optimizers_from_shards_to_owners(name):
    kind = getattr(torch.optim, name)
    saved = train_and_save(2, "full_shard", optimizer=kind)

    def script(rank):
        job = Job("zero", seed=99, optimizer=kind)
        with job.keeper() as keeper:
            job.steps = keeper.load()
            loaded = job.held()
            job.step()
            return loaded, job.held()

    results = run(3, script)
    assert_same(stitch([loaded for loaded, _ in results]), saved)
    assert_near(stitch([held for _, held in results]), twin(4, kind))


def make_special(name):
    sparse = name in ("SparseAdam", "SGD")
    model = nn.Embedding(9, 3, sparse=sparse)
    options = {"SGD": {"momentum": 0.9}, "LBFGS": {"max_iter": 2}}.get(name, {})
    return model, getattr(torch.optim, name)(model.parameters(), lr=0.1, **options)


@pytest.mark.parametrize(
    "name",
    [
        "Adafactor",
        "LBFGS",
        pytest.param("Muon", marks=needs("torch.optim:Muon")),
        "SparseAdam",
        "SGD",
    ],
)
def test_optimizers_with_factored_nested_or_sparse_state(name):
    def train(resume):
        torch.manual_seed(int(resume))
        model, optimizer = make_special(name)
        with shardkeep.Keeper() as keeper:
            keeper.track(model=model, optimizer=optimizer)
            for step in range(keeper.load(), 6):

                def closure(step=step):
                    optimizer.zero_grad()
                    loss = model(torch.tensor([step % 4, 5])).sub(1).pow(4).sum()
                    loss.backward()
                    return loss

                optimizer.step(closure)
                if keeper.step == 3:
                    keeper.save()
        return model.state_dict()

    unbroken = train(resume=False)
    assert_same(train(resume=True), unbroken)


class OnShards(torch.optim.Optimizer):
    """Keeps momentum as plain tensors the size of this rank's shards."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            momentum = self.remember(self.state[parameter], local(parameter.grad))
            local(parameter).sub_(momentum, alpha=self.param_groups[0]["lr"])

    def remember(self, state, grad):
        state["momentum"] = state.get("momentum", 0) * 0.5 + grad
        return state["momentum"]


class Quantized(OnShards):
    """Like 8-bit Adam: bytes that mean nothing without this shard's own scale."""

    def remember(self, state, grad):
        momentum = grad + (state["bytes"] * state["scale"] * 0.5 if state else 0)
        state["scale"] = momentum.abs().sum().reshape(1) / 127 + 1e-9
        state["bytes"] = (momentum / state["scale"]).round().to(torch.int8)
        return momentum


def resume_and_finish(kind):
    def script(rank):
        job = Job("full_shard", optimizer=kind)
        with job.keeper() as keeper:
            job.steps = keeper.load()
            job.train(5 - job.steps)
            return job.held()

    return script


def test_elementwise_state_on_plain_shards_moves_to_other_ranks():
    train_and_save(2, "full_shard", optimizer=OnShards)
    assert_near(shardkeep.read("checkpoints"), twin(3, OnShards))
    weights = under("model", stitch(run(3, resume_and_finish(OnShards))))
    assert_near(weights, under("model", twin(5, OnShards)))


def test_state_that_is_not_elementwise_is_kept_per_rank():
    unbroken = run(2, resume_and_finish(Quantized))
    saved = train_and_save(2, "full_shard", optimizer=Quantized)
    for held, expected in zip(run(2, resume_and_finish(Quantized)), unbroken, strict=True):
        assert_same(stitch([held]), stitch([expected]))
    # No rank's part is passed off as the whole.
    assert not under("optimizer", shardkeep.read("checkpoints"))

    def elsewhere(strategy):
        def script(rank):
            job = Job(strategy, seed=99, optimizer=Quantized)
            with job.keeper() as keeper:
                before = job.held()
                message = error_of(keeper.load)
                assert_same(stitch([job.held()]), stitch([before]))
                assert keeper.load(only=["model"]) == 0
                return message, job.held()

        return script

    for ranks, strategy in ((3, "full_shard"), (2, "ddp")):
        results = run(ranks, elsewhere(strategy))
        assert all("not elementwise" in text and "2 ranks" in text for text, _ in results)
        assert_same(under("model", stitch([h for _, h in results])), under("model", saved))


def test_state_that_a_load_rounds_is_warned_of(caplog):
    for dtype in (torch.float64, torch.float32):
        model = torch.nn.Linear(2, 2, dtype=dtype)
        optimizer = torch.optim.Adam(model.parameters())
        with shardkeep.Keeper() as keeper:
            keeper.track(model=model, optimizer=optimizer)
            keeper.load()
            model(torch.ones(2, dtype=dtype)).sum().backward()
            optimizer.step()
            keeper.save()
    assert any("'optimizer'" in message for message in caplog.messages), caplog.messages
