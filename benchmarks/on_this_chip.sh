#!/usr/bin/env bash
# Runs the op tests on the GPU or TPU that is here, then times the ops. Arguments go to the benchmark.
set -euo pipefail
cd "$(dirname "$0")/.."

python -m pytest -n 0 -m 'not h100 and not tpu' --timeout 120 -k 'mosaic or cudnn' tests/ops tests/training/test_kernels.py
python -m pytest -n 0 -m 'not h100' --timeout 120 tests/ops/test_sparse_kernels.py
python -m benchmarks.ops "$@"
