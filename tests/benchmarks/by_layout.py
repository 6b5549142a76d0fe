"""A Qwen3-MoE of 116M weights, saved in one layout and loaded in the next."""

import functools

import torch.distributed.checkpoint.state_dict as dcp_state
from contenders import Dcp, Shardkeep
from trials import Trials, load_from_others
from workload import Workload

from layouts import Parallel, qwen_moe

RING = {
    "fsdp2 tp2": "FSDP, TP",
    "fsdp4 ep2": "FSDP, EP",
    "pp2 fsdp2": "PP, FSDP",
    "pp2 fsdp2 tp2": "PP, TP, DP",
}
make_model = functools.partial(
    qwen_moe,
    vocab_size=32000,
    hidden_size=512,
    num_hidden_layers=8,
    num_attention_heads=8,
    num_key_value_heads=4,
    head_dim=64,
    num_experts=8,
    moe_intermediate_size=768,
)


class DcpOfStages(Dcp):
    """Stages' optimizers have groups of one number, which collide unless they are flattened."""

    def _state(self):
        options = dcp_state.StateDictOptions(flatten_optimizer_state_dict=True)
        objects = self.workload.model, self.workload.optimizer
        weights, state = dcp_state.get_state_dict(*objects, options=options)
        return {"model": weights, "optimizer": state}


def save_base(_, folder, __):
    make_model().save_pretrained(folder / "base")


def _start(layout, setting, folder):
    class InLayout(Workload):
        def _build(self, _):
            job = Parallel(make_model, layout, folder / "base")
            return job.model, job.optimizer

    trials = Trials(setting, folder, InLayout)
    return trials, Shardkeep(trials.workload), DcpOfStages(trials.workload)


def save(layout, setting, folder, rounds):
    """Leaves a checkpoint of each contender in the folder."""
    trials, ours, peer = _start(layout, setting, folder)
    contenders = {"copy": ours, "DCP": peer}.items()
    figures = trials.repeat(rounds, lambda: [trials.save_at_rest(*one) for one in contenders])
    ours.save(folder / "ours").result()
    peer.save(folder / "dcp").result()
    return figures


def load(layout, setting, folder, rounds):
    return load_from_others(*_start(layout, setting, folder), folder, rounds)
