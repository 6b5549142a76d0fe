"""Weights and buffers that are not plain, and those that differ from what the save knew."""

import subprocess
import sys

import peft
import pytest
import torch
import transformers
from torch import nn

import shardkeep
from ranks import error_of
from training import Job, Net, assert_same, seeded


def move(saved, fresh):
    with shardkeep.Keeper() as keeper:
        keeper.track(model=saved)
        keeper.save()
        keeper.track(model=fresh)
        keeper.load()


def llama(device="cpu"):
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 9}
    config = transformers.LlamaConfig(num_hidden_layers=1, tie_word_embeddings=True, **sizes)
    with torch.device(device):
        return transformers.LlamaForCausalLM(config)


def test_what_to_empty_loses_is_restored_or_warned_of(caplog):
    first = llama()
    caplog.clear()  # of what its imports have logged
    move(first, llama().bfloat16().float())
    assert not caplog.messages
    emptied = llama("meta").to_empty(device="cpu")
    emptied.lm_head.weight = nn.Parameter(emptied.lm_head.weight.clone())
    emptied.model.rotary_emb.inv_freq.fill_(float("nan"))
    emptied.model.rotary_emb.original_inv_freq.zero_()
    move(llama(), emptied)
    restored, ties = caplog.messages
    assert "now have the saving job's values: model.rotary_emb.inv_freq" in restored
    assert "lm_head.weight and model.embed_tokens.weight" in ties
    assert_same(dict(emptied.named_buffers()), dict(llama().named_buffers()))


@pytest.mark.parametrize("size", [4, 4096])
def test_what_to_empty_has_left_is_known_though_it_looks_sensible(size, caplog, monkeypatch):
    def make(value):
        model = nn.Linear(2, 2)
        model.register_buffer("table", torch.full((size,), value), persistent=False)
        return model

    with monkeypatch.context() as patches:  # as memory that another table had
        patches.setattr(torch, "empty_like", lambda one, **_: torch.full_like(one, 3))
        emptied, refilled = (make(1.0).to_empty(device="cpu").double() for _ in range(2))
    refilled.table.data.fill_(2)
    move(make(1.0), refilled)
    assert (refilled.table[0], "other values than when it was saved" in caplog.text) == (2, True)
    if size == 4:
        move(make(1.0), emptied)
        assert emptied.table.tolist() == [1] * 4
    else:
        assert "are uninitialised" in error_of(move, make(1.0), emptied)


def test_to_empty_is_watched_whichever_is_imported_first_and_hinders_no_swap():
    script = """if True:
        import shardkeep, torch
        torch.__future__.set_swap_module_params_on_conversion(True)
        model = torch.nn.BatchNorm1d(2)
        model.register_buffer("table", torch.ones(2), persistent=False)
        model.to_empty(device="cpu").load_state_dict(torch.nn.BatchNorm1d(2).state_dict())
        assert shardkeep._compat.emptied.is_emptied(model, "table")
    """
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)


TIES = {
    "none": lambda weight: nn.Parameter(weight.clone()),
    "parameter": lambda weight: weight,
    "data": lambda weight: nn.Parameter(weight.data),
    "transposed": lambda weight: nn.Parameter(weight.T),
    "rows": lambda weight: nn.Parameter(weight.data[1:]),
    "copied rows": lambda weight: nn.Parameter(weight[1:].clone()),
}


@pytest.mark.parametrize(
    ("there", "here", "warning"),
    [
        ("data", "data", None),
        ("transposed", "transposed", None),
        ("parameter", "data", None),
        ("data", "none", "tied weights that are separate here"),
        ("transposed", "none", "tied weights that are separate here"),
        ("rows", "rows", None),
        ("rows", "copied rows", "tied weights that are separate here"),
        ("copied rows", "rows", "share their memory here"),
        ("none", "data", "share their memory here"),
    ],
)
def test_a_tie_through_memory_alone_is_compared_too(there, here, warning, caplog):
    saved, fresh = (nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)) for _ in range(2))
    saved[1].weight, fresh[1].weight = TIES[there](saved[0].weight), TIES[here](fresh[0].weight)
    move(saved, fresh)
    assert_same(fresh.state_dict(), saved.state_dict())
    assert len(caplog.messages) == bool(warning)
    assert not warning or (warning in caplog.text and "1.weight" in caplog.text)


@pytest.mark.parametrize("is_tied_there", [True, False])
@pytest.mark.parametrize("is_tied_here", [True, False])
def test_a_tie_between_two_models_is_compared(is_tied_there, is_tied_here, caplog):
    for is_tied, call in ((is_tied_there, "save"), (is_tied_here, "load")):
        encoder, decoder = nn.Linear(3, 3), nn.Linear(3, 3)
        if is_tied:
            decoder.weight = encoder.weight
        with shardkeep.Keeper() as keeper:
            keeper.track(encoder=encoder, decoder=decoder)
            getattr(keeper, call)()
    warnings = ["weight and encoder/weight" in one for one in caplog.messages]
    assert warnings == [True] * (is_tied_there != is_tied_here)


def test_a_tie_that_is_made_after_tracking_counts(caplog):
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    optimizer = torch.optim.SGD(model[0].parameters())
    with shardkeep.Keeper() as keeper:
        keeper.track(model=model, optimizer=optimizer)
        model[1].weight = model[0].weight
        optimizer.step()
        keeper.save()
        keeper.load()
    assert caplog.messages == []


def test_sharding_does_not_part_a_tie_through_memory():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].weight = TIES["transposed"](model[0].weight)
    with shardkeep.Keeper() as keeper:
        assert "0.weight and 1.weight are two tensors on" in error_of(keeper.shard, model)
    assert model[1].weight.data_ptr() == model[0].weight.data_ptr()


def test_a_buffer_with_other_sensible_values_stays_and_is_warned_of(caplog):
    scaled = llama()
    scaled.model.rotary_emb.inv_freq /= 4
    move(llama(), scaled)
    assert torch.equal(4 * scaled.model.rotary_emb.inv_freq, llama().model.rotary_emb.inv_freq)
    assert "model.rotary_emb.inv_freq" in caplog.messages[0]


def test_a_zeroed_mask_is_restored_and_a_setting_of_zero_stays():
    saved, fresh = nn.Module(), nn.Module()
    for module, factor in ((saved, 1), (fresh, 0)):
        mask = torch.full((8, 8), -torch.inf if factor else 0.0).triu(1)
        module.register_buffer("mask", mask, persistent=False)
        module.register_buffer("weight_of_loss", torch.tensor(0.5 * factor), persistent=False)
    move(saved, fresh)
    assert (torch.equal(fresh.mask, saved.mask), fresh.weight_of_loss) == (True, 0)


def test_an_uninitialised_buffer_that_is_too_large_to_be_stored_is_refused():
    saved, fresh = nn.Module(), nn.Module()
    saved.register_buffer("table", torch.arange(5000.0), persistent=False)
    fresh.register_buffer("table", torch.zeros(5000), persistent=False)
    assert "compute them before the load: table" in error_of(move, saved, fresh)


def test_a_buffer_that_no_load_would_give_memory_is_computed_by_its_library_or_refused():
    saved, fresh = llama(), llama()
    fresh.model.rotary_emb.to("meta")
    move(saved, fresh)
    assert torch.equal(fresh.model.rotary_emb.inv_freq, saved.model.rotary_emb.inv_freq)

    def with_table(device):
        module = nn.Linear(2, 2)
        module.register_buffer("table", torch.ones(2, device=device), persistent=False)
        return module

    assert "table" in error_of(move, with_table("cpu"), with_table("meta"))


def test_a_cache_in_a_non_persistent_buffer_is_not_warned_of(caplog):
    saved, fresh = nn.Module(), nn.Module()
    for module in (saved, fresh):
        module.register_buffer("cache", torch.zeros(3), persistent=False)
        module.register_buffer("scale", torch.tensor(True), persistent=False)
    with shardkeep.Keeper() as keeper:
        keeper.track(model=saved)
        saved.cache += 1
        keeper.save()
        keeper.track(model=fresh)
        keeper.load()
    assert not caplog.messages


def test_weights_that_are_frozen_on_one_side_are_warned_of_in_a_resume(caplog):
    job, fresh = Job("local"), Job("local")
    job.bare.first.bias.requires_grad_(False)
    fresh.bare.head.bias.requires_grad_(False)
    with job.keeper() as keeper:
        job.step()
        keeper.save()
    with fresh.keeper() as keeper:
        keeper.load(only=["model"])
        assert not caplog.messages
        keeper.load()
    assert [line.partition(". If that")[0] for line in caplog.messages] == [
        "'model' has weights that were frozen when it was saved and are trainable here: first.bias",
        "'model' has weights that were trainable when it was saved and are frozen here: head.bias",
    ]


def test_lazy_modules_take_their_shapes_from_the_checkpoint():
    def make():
        layers = nn.LazyLinear(3), nn.LazyBatchNorm1d(), nn.Linear(3, 1)
        return nn.Sequential(*layers)

    job, fresh = Job("local", make), Job("local", make, seed=1)
    with job.keeper() as keeper:
        keeper.save("before")
        job.train(2)
        keeper.save("after")
    with fresh.keeper() as keeper:
        keeper.load("before")
        assert fresh.bare[0].has_uninitialized_params()
        fresh.steps = keeper.load("after")
        assert fresh.train(2) == job.train(2)
        assert_same(keeper.state_dict("model"), job.bare.state_dict())


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_sparse_buffer_comes_back_with_other_entries(layout):
    saved, fresh = seeded(Net), seeded(Net, 1)
    saved.first.register_buffer("edges", torch.ones(3, 3).triu().to_sparse(layout=layout))
    fresh.first.register_buffer("edges", torch.eye(3).to_sparse(layout=layout))
    move(saved, fresh)
    assert fresh.first.edges.layout == layout
    assert torch.equal(fresh.first.edges.to_dense(), torch.ones(3, 3).triu())


@pytest.mark.parametrize("view", [torch.conj, lambda one: one.conj().imag])
def test_a_buffer_that_is_a_conjugate_or_negated_view_is_loaded_in_place(view):
    saved, fresh = nn.Module(), nn.Module()
    for module in (saved, fresh):
        module.register_buffer("waves", view(torch.randn(3, dtype=torch.complex64)))
    buffer = fresh.waves
    move(saved, fresh)
    assert fresh.waves is buffer
    assert torch.equal(buffer, saved.waves)


@pytest.mark.parametrize("garbage", [0.0, 3e-12, 4e-8])
def test_a_librarys_scale_that_to_empty_has_lost_is_restored(garbage):
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 9}
    saved, fresh = (
        transformers.Gemma3TextModel(transformers.Gemma3TextConfig(**sizes)) for _ in "ab"
    )
    fresh.embed_tokens.embed_scale.fill_(garbage)
    move(saved, fresh)
    assert fresh.embed_tokens.embed_scale == 4


def test_a_buffer_that_only_a_fresh_start_fills_is_restored():
    def start():
        job = Job("local")
        job.bare.register_buffer("table", torch.zeros(3), persistent=False)
        with job.keeper() as keeper:
            if keeper.load() == 0:
                job.bare.table += torch.arange(3)
            job.train(2)
            keeper.save()
        return job.bare.table.tolist()

    assert start() == start() == start() == [0, 1, 2]


class Positions(nn.Module):
    def __init__(self, length=8):
        super().__init__()
        self.linear = nn.Linear(2, 2)
        self.grow(length)

    def grow(self, length):
        self.register_buffer("table", torch.arange(length).cos(), persistent=False)


def emptied(length):
    with torch.device("meta"):
        return Positions(length).to_empty(device="cpu")


@pytest.mark.parametrize("change", ["longer context", "regrown", "written in place"])
def test_a_buffer_that_is_left_empty_is_told_of_though_the_save_has_no_values_for_it(
    change, caplog
):
    saved, fresh = Positions(), emptied(16 if change == "longer context" else 8)
    with shardkeep.Keeper() as keeper:
        keeper.track(model=saved)
        if change == "regrown":
            saved.grow(12)
        elif change == "written in place":
            saved.table += 1
        keeper.save()
        keeper.track(model=fresh)
        if change == "written in place":
            keeper.load()
            assert "other values than when it was saved: table" in caplog.text
            return
        assert "compute them before the load: table" in error_of(keeper.load)
        fresh.table.zero_()
        keeper.load()


@pytest.mark.parametrize("change", ["low frequencies", "rounded", "none"])
def test_rotary_frequencies_are_compared_each_by_its_own_size(change, caplog):
    saved, fresh = Positions(), Positions()
    saved.table, fresh.table = (5e5 ** -torch.linspace(0, 1, 64) for _ in range(2))
    if change == "low frequencies":
        fresh.table[32:] /= 8
    fresh.table = fresh.table.bfloat16() if change == "rounded" else fresh.table.double()
    move(saved, fresh)
    assert ("other values than when it was saved: table" in caplog.text) == (change != "none")


def test_another_alpha_pattern_is_warned_of(caplog):
    def adapted(**options):
        return peft.get_peft_model(Net(), peft.LoraConfig(target_modules=["first"], **options))

    move(adapted(alpha_pattern={"first": 64}), adapted())
    assert "scaled otherwise than when it was saved: default" in caplog.text
