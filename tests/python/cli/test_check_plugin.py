"""`shardkeep check-plugin` passes good plugins, and says what is wrong with each broken one."""

import re
from pathlib import Path

import pytest

from native import TEMPLATE, assert_passes_all, build_plugin, check_plugin, run_check_plugin
from ranks import BUILD

BUILT_IN = BUILD / "lib/shardkeep/plugins"
OTHERS = BUILD / "test_plugins"
FAULTY = OTHERS / "faulty.so"
DRIFTING = BUILD / "test_strategies/drifting.so"
LOSSY_OWNERS = BUILD / "test_strategies/lossy_owners.so"
TRAINING_CHECKS = [
    "gradients",
    "accumulation",
    "skipped_units",
    "repeated_units",
    "evaluation",
    "narrow_compute",
    "resume",
]
FURTHER_CHECKS = ["hosts", "tolerance", "replicas", "own_state"]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("ddp", {}),
        ("zero", {"stage": 1}),
        ("zero", {"stage": 2}),
        ("zero", {"stage": 3}),
        *(("zero", {"stage": stage, "split": "parameters"}) for stage in (1, 2, 3)),
        ("shard_grad_op", {}),
        ("full_shard", {}),
    ],
)
def test_the_built_in_strategies_pass(name, options):
    passed = assert_passes_all(BUILT_IN / f"{name}.so", **options)
    assert [passed[check] for check in TRAINING_CHECKS] == ["4 cases"] * len(TRAINING_CHECKS)
    assert [passed[check] for check in FURTHER_CHECKS] == [
        *("11 cases", "it declares none, and is exact"),
        *("equal for 106 steps on 4 ranks", "it has none"),
    ]
    assert ("is sharded, but type 'local'" in passed["coverage"]) == (name == "ddp")


def test_a_strategy_may_refuse_some_numbers_of_ranks():
    hybrid = BUILD / "installed/plugins/hybrid_shard.so"
    passed = assert_passes_all(hybrid)
    assert passed["gradients"].startswith("3 cases; it refused 1")
    assert "on hosts 0, 1, 0: each host needs as many ranks" in passed["hosts"]
    failed = check_plugin(hybrid, "--only", "gradients", group_size=5)["failed"]
    assert failed["gradients"].startswith("it refused every case, such as 1 rank: groups of 5")
    assert_passes_all(hybrid, "--only", "gradients", "--ranks", "6", group_size=3)


def test_a_strategy_that_only_saves_and_loads_skips_the_training_checks():
    outcomes = check_plugin(OTHERS / "row_by_row.so")
    assert outcomes["failed"] == {}
    checks = TRAINING_CHECKS + FURTHER_CHECKS
    assert outcomes["skipped"] == dict.fromkeys(checks, "it only saves and loads")


def test_the_faulty_plugin_passes_without_a_fault():
    assert_passes_all(FAULTY, "--ranks", "2,3")
    assert_passes_all(FAULTY, "--only", "gradients", fault="polls")
    assert_passes_all(FAULTY, "--only", "options", fault="prints")
    skipped = check_plugin(FAULTY, "--only", "narrow_compute", fault="refuses_narrow")["skipped"]
    assert skipped["narrow_compute"].endswith("only one dtype")


# The check that finds each fault, and its reason.
FAULTS = {
    "any_option": ("options", "it accepts the unknown option 'no_such_option'"),
    "vague_refusal": ("options", "does not name it: no"),
    "gap": ("coverage", "in a save: for model/count, the pieces leave a gap"),
    "overlap": ("coverage", "on 2 ranks, in a save: for model/count, two pieces overlap"),
    "rank_0_writes": ("coverage", "in a save by ranks 1 and up: .* leave a gap"),
    "load_gap": ("coverage", "in a load, rank 0: strategy 'faulty' .* leave a gap"),
    "rounds_down": ("uneven_shards", "for model/tensor0, .* they cover 34 of 35 elements"),
    "no_empty_shard": ("empty_shards", "on 2 ranks, in a save, .* an empty shard"),
    "changing_plan": ("determinism", "the same holdings gave rank 0 another plan"),
    "failing_load": ("reshard", "in a load: .* cannot repair"),
    "crash": ("coverage", r"rank 0, in plan_save: it crashed with signal 11 \(Segm"),
    "exit": ("coverage", "in plan_save: it ended the process with status 0"),
    "own_gradients": ("gradients", "^2 ranks, .* master gradient of .* where the reference has"),
    "stale_weights": ("gradients", "step 2: the whole weight of .* where the reference has"),
    "no_wait": ("gradients", "still belongs to an all_gather, which has not been waited for"),
    "waits_twice": ("gradients", "in before_forward of unit 0: work 1 .* already waited for"),
    "stray_work": ("gradients", "it never waited for an all_reduce of 1 F32"),
    "frees": ("gradients", "the whole weight of .* is not resident"),
    "loses": ("gradients", "the whole weight of .* was lost when a buffer was not resident"),
    "out_of_range": ("gradients", "the target of a copy is out of range: 16 elements from 1 on"),
    "mismatch": ("gradients", "it starts an all_reduce .* rank 0 has started an all_gather"),
    "lone_refusal": ("gradients", r"deadlock: .* rank 1 has refused the model \(not here\)"),
    "no_ranks": ("gradients", "it refused every case"),
    "drops_gradients": ("accumulation", "master gradient of .* where the reference has"),
    "waits_in_backward": ("skipped_units", "deadlock: (?=.*an all_gather)(?=.*a reduce_scatter)"),
    "frees_after_evaluation": ("evaluation", "the whole weight of .* is not resident"),
    "wide": ("narrow_compute", "the whole weight of embedding is F32, not BF16"),
    "counts_calls": ("repeated_units", "step 1: strategy 'faulty': a second call"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_broken_plugin_fails_with_the_reason(fault):
    check, reason = FAULTS[fault]
    failed = check_plugin(FAULTY, "--only", check, fault=fault)["failed"]
    assert list(failed) == [check]
    assert re.search(reason, failed[check])


def test_those_with_state_owners_and_losses_pass_without_a_fault():
    assert assert_passes_all(DRIFTING, "--ranks", "2,3")["replicas"].startswith("3 train apart")
    assert_passes_all(DRIFTING, "--ranks", "3", "--only", "replicas", fault="none_but_late")
    assert_passes_all(LOSSY_OWNERS, "--ranks", "2,3")
    assert_passes_all(LOSSY_OWNERS, "--ranks", "2,4", group_size=2, apart=True)


def test_gradients_may_be_quantized_by_blocks_that_have_padding_in_them():
    assert_passes_all(LOSSY_OWNERS, "--ranks", "2,3", fault="none_but_int8")


def test_an_owners_run_is_a_multiple_of_the_block_too():
    passed = assert_passes_all(LOSSY_OWNERS, "--ranks", "2,3", "--only", "gradients", block=24)
    assert passed["gradients"] == "2 cases"


FAULTS_OF_STATE = {
    "undeclared": ("gradients", "master gradient of .* where the reference has"),
    "late": ("replicas", "step 21: the master gradient of"),
    "mixed": ("gradients", "must let replicas differ in all trainable units or none"),
    "own_step": ("replicas", "step 5: .* differs between ranks 0 and 1, but it has not declared"),
    "hidden_counter": ("own_state", "resumed after step 53: .* list_state must have all"),
    "hidden_average": ("own_state", "resumed after step 53: .* list_state must have all"),
    "no_reset": ("own_state", "of the weights alone: .* reset_state must set all of its state"),
    "undeclared_state": ("resume", "both hold .*/drift/.*, which it has not declared"),
    "gap": ("resume", "for @strategy:model/average/.*, the pieces leave a gap"),
    "early": ("gradients", "step 2: its state drift/.* has changed outside finish_step"),
    "frees": ("gradients", r"it frees buffer \d+, which has state of its own"),
    "twice": ("gradients", "its state 'average/embedding' is listed twice"),
    "no_dtype": ("gradients", "its state 'counter' has neither a buffer, nor data with a dtype"),
}
FAULTS_OF_OWNERS = {
    "cuts": ("coverage", "its layout promises whole parameters, but cuts"),
    "overlaps": ("gradients", "its layout puts .* over another parameter"),
    "equal_hosts": ("hosts", "ranks on hosts 0, 1, 0, .* 3 ranks cannot be split into groups of 2"),
    "undeclared": ("gradients", "master gradient .* a lossy strategy must declare its tolerance"),
    "lossy_weights": ("gradients", "whole weight .* a lossy strategy must declare its tolerance"),
    "understated": ("tolerance", "master gradient .* beyond its tolerance of 0.0001"),
    "coarse_weights": ("tolerance", "whole weight .* beyond its tolerance of 0.001"),
    "fixed_point": ("tolerance", "numbers of about 0.0039.* beyond its tolerance of 0.0078"),
    "any_tolerance": ("tolerance", "has a tolerance of 1, which is not from 0 to below 1"),
    "reads_others": ("gradients", "master gradient of .* was lost .* in a reduce to another rank"),
    "no_such_root": ("gradients", "the root 2 is no place in a group of 2"),
    "own_root": ("gradients", "a reduce of place 1's 12 F32 .* a reduce of place 0's"),
    "short_counts": ("gradients", "has 12 elements, which its 2 parts do not add up to"),
    "own_counts": ("gradients", r"all_gather_uneven of 0 \+ 12 F32 .* of 12 \+ 0 F32"),
    "exchange_in_place": ("gradients", "the target of an all_to_all overlaps its source"),
    "unexpected": ("gradients", "it expects 12 elements of place 0, which sends 0"),
    "scales_codes": ("gradients", "the span that it scales is I8, which is no float"),
    "adds_in_place": (
        "gradients",
        "it adds 12 elements to 12, which must be as many and lie apart",
    ),
    "adds_too_far": ("gradients", "the source of an addition is out of range"),
    "unequal_blocks": ("gradients", "a scale of F32 for each equal block, not 12 I8 and 5 F32"),
    "freed_codes": ("gradients", r"the span of codes is in buffer \d+, which is not resident"),
}


@pytest.mark.parametrize(
    ("plugin", "fault", "check", "reason"),
    [
        pytest.param(plugin, fault, *found, id=f"{plugin.stem} {fault}")
        for plugin, faults in ((DRIFTING, FAULTS_OF_STATE), (LOSSY_OWNERS, FAULTS_OF_OWNERS))
        for fault, found in faults.items()
    ],
)
def test_a_mistake_in_state_layout_or_arithmetic_fails_with_the_reason(
    plugin, fault, check, reason
):
    failed = check_plugin(plugin, "--only", check, "--ranks", "2,3", fault=fault)["failed"]
    assert list(failed) == [check]
    assert re.search(reason, failed[check])


def test_a_resume_finds_weights_that_were_gathered_before_the_load():
    arguments = "--only", "gradients,resume", "--ranks", "2"
    failed = check_plugin(FAULTY, *arguments, fault="ignores_load")["failed"]
    assert list(failed) == ["resume"]
    assert "resumed on 2 ranks, rank" in failed["resume"]
    assert "step 3: the whole weight of embedding has" in failed["resume"]


def test_a_hang_is_named_and_ends_the_run():
    arguments = "--only", "gradients,resume", "--timeout", "2"
    outcomes = check_plugin(FAULTY, *arguments, fault="hang")
    assert outcomes["failed"] == {
        "gradients": "1 rank, rank 0, step 1, in after_forward of unit 0: "
        "it had not returned after 2 s"
    }
    assert outcomes["skipped"] == {"resume": "not run, since 'gradients' failed"}


@pytest.mark.parametrize(
    ("extra", "check", "reason"),
    [
        ("int helper(void) { return 1; }", "exports", "it also exports helper"),
        ("int table[4] = {1};", "exports", "it also exports table"),
        (
            "__attribute__((constructor)) static void early(void) { __builtin_abort(); }",
            "loading",
            "while loading: it crashed with signal 6",
        ),
    ],
)
def test_what_else_is_in_the_file_counts(extra, check, reason):
    Path("extra.c").write_text(extra)
    plugin = build_plugin(TEMPLATE, "extra.c", "-s")
    assert reason in check_plugin(plugin, "--only", "exports")["failed"][check]


def test_a_plugin_must_not_link_core():
    library = BUILD / "lib"
    plugin = build_plugin(
        TEMPLATE, "-Wl,--no-as-needed", f"-L{library}", "-lshardkeep", f"-Wl,-rpath,{library}"
    )
    assert "links libshardkeep.so" in check_plugin(plugin, "--only", "exports")["failed"]["exports"]


def test_a_table_with_only_some_step_hooks_fails():
    Path("half.c").write_text(TEMPLATE.read_text().replace(".end_training = end,", ""))
    failed = check_plugin(build_plugin("half.c"))["failed"]
    assert "not all of begin_training, end_training and lay_out" in failed["loading"]


def test_an_exception_must_not_leave_a_hook():
    Path("throws.cpp").write_text("""
        #include <shardkeep/plugin.h>
        static sk_error* plan(const sk_strategy*, const sk_holdings*, sk_plan*) { throw 1; }
        const sk_plugin* shardkeep_plugin_v1(const sk_host*) {
          static const char* const types[] = {"ddp", nullptr};
          static const sk_plugin table{sizeof table, 0, "throws", "", types, {}, {}, plan, plan};
          return &table;
        }""")
    failed = check_plugin(build_plugin("throws.cpp", compiler="c++"), "--only", "coverage")[
        "failed"
    ]
    assert "in plan_save: an exception crossed the ABI" in failed["coverage"]


def test_a_file_that_is_no_plugin_fails_and_nothing_else_runs():
    Path("page.so").write_text("<html>")
    result = run_check_plugin("page.so")
    first, *skipped, last = result.stdout.splitlines()
    assert result.returncode == 1
    assert first.split()[:2] == ["failed", "loading"]
    assert first.endswith("it is not a shared library")
    assert {line.split()[0] for line in skipped} == {"skipped"}
    assert last.endswith("page.so fails loading")


@pytest.mark.parametrize(
    ("arguments", "options", "expected"),
    [
        ([], {}, "file is required"),
        (["absent.so"], {}, "absent.so does not exist"),
        (["."], {}, "is a directory"),
        ([FAULTY, "--ranks", "0"], {}, "--ranks"),
        ([FAULTY, "--timeout", "0"], {}, "--timeout"),
        ([FAULTY, "--only", "gradient"], {}, "there is no check 'gradient'"),
        ([FAULTY, "--config", "absent.toml"], {}, "absent.toml"),
        ([BUILT_IN / "zero.so"], {"stage": 7}, "'stage' must be a whole number from 1 to 3"),
    ],
)
def test_a_wrong_call_exits_with_two(arguments, options, expected):
    result = run_check_plugin(*arguments, **options)
    assert result.returncode == 2
    assert expected in result.stderr
