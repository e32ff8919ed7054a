#!/usr/bin/env bash
# Usage: benchmarks/gpu.sh MINUTES [DEVICE]
# Makes the measurements that need a GPU, most important first, and records them in book/results.
# No step starts after MINUTES, and training stops then. Repeat the command to continue.
set -euo pipefail
cd "$(dirname "$0")/.."

deadline_s=$((60 * ${1:?Usage: benchmarks/gpu.sh MINUTES [DEVICE]}))
device=${2:-cuda}
marker_directory="_build/measured-$device"
mkdir -p "$marker_directory"

run_once() {
  local marker="$marker_directory/$1"
  shift
  if [[ ! -e $marker ]] && ((SECONDS < deadline_s)); then
    "$@"
    touch "$marker"
  fi
}

train_until_deadline() {
  local minutes=$(((deadline_s - SECONDS) / 60))
  if ((minutes > 0)); then
    hazardnb run "$@" --profile paper --device "$device" --record --time-limit "$minutes"
  fi
}

run_once tests pytest tests/training/test_loop.py tests/training/test_step.py
if [[ $device != cpu ]]; then # On a CPU, these steps would replace the committed timings.
  for chapter in ladle fire coal smoke fog; do
    run_once "timing-$chapter" papermill "notebooks/$chapter/4_timing.ipynb" "$marker_directory/$chapter.ipynb" \
      -p profile standard -p device "$device" -p record True
  done
  run_once loop hazardnb bench loop --device "$device" --record
fi
train_until_deadline ladle --variant light --variant entropy --variant unet
train_until_deadline fire --variant groups --variant dilated --variant full
train_until_deadline coal --data pits --variant focal --variant entropy
train_until_deadline coal --variant focal --variant unet
