"""Runs tests/lender/suite.cpp on two lenders. test_libtorch.py starts it on the third."""

import ctypes

import pytest
import torch

import shardkeep
from native import needs_stand_in, output_of
from ranks import BUILD, error_of, run
from sharded import Block, Net, config_for, loss_of, make_optimizer, sample_config, train
from shardkeep._ffi import sharding_abi
from shardkeep._ffi.calls import check
from shardkeep._sharding import model as sharded_model
from shardkeep._sharding.groups import Groups
from shardkeep._sharding.lender import Lender


@pytest.mark.parametrize("ranks", [1, 3, 4])
def test_pythons_lender_passes_the_suite(ranks):
    def rank_main(rank):
        suite = ctypes.CDLL(BUILD / "installed/liblender_suite.so").run_lender_suite
        suite.restype = ctypes.c_void_p
        lender, failures = Lender(Groups(), torch.device("cpu")), ctypes.create_string_buffer(4096)
        room = ctypes.c_size_t(len(failures))
        check(suite(ctypes.byref(lender.table), rank, ranks, None, failures, room))
        return failures.value.decode()

    assert run(ranks, rank_main) == [""] * ranks


@needs_stand_in
def test_nccls_lender_passes_the_suite_with_the_host_for_its_gpus():
    lines = output_of(BUILD / "installed/nccl_suite_on_host").splitlines()
    assert sorted(lines) == [f"rank {rank}: passed" for rank in range(4)]


def test_a_trainer_of_abi_1_0_keeps_its_strategies_and_is_refused_those_that_need_more(monkeypatch):
    class OldLender(Lender):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.table.struct_size = sharding_abi.Lender.broadcast.offset

    monkeypatch.setattr(sharded_model, "Lender", OldLender)
    monkeypatch.setattr(sharding_abi, "MODEL_TRACKS_STRATEGY", 0)

    def rank_main(rank):
        with shardkeep.Keeper(config_for("full_shard")) as keeper:
            model = keeper.shard(Net(), [Block])
            train(model, make_optimizer(model), range(2))
        with shardkeep.Keeper(config_for("zero 3 parameters")) as keeper:
            model = keeper.shard(Net(), [Block])
            assert "build the trainer against ABI 1.1" in error_of(loss_of, model, 0)
        monkeypatch.setattr(sharded_model, "Lender", Lender)
        with shardkeep.Keeper(sample_config("diloco")) as keeper:
            assert "which this trainer would not save" in error_of(keeper.shard, Net())

    run(2, rank_main)
