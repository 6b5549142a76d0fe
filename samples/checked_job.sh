#!/bin/sh
# Starts a job only if `shardkeep doctor` finds no problem, and keeps the report for later:
#
#   samples/checked_job.sh torchrun --standalone --nproc-per-node 2 samples/train.py
#
# The doctor reads the same shardkeep.toml as the job, so it examines the job's own directories.
report=doctor-$(uname -n).txt
if ! shardkeep doctor >"$report"; then
  grep '^problem: ' "$report" >&2
  exit 1
fi
grep '^warning: ' "$report" >&2
exec shardkeep supervise "$@"
