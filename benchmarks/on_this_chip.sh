#!/usr/bin/env bash
# Runs the op tests on the GPU or TPU that is here, then times the ops. Arguments go to the benchmark, and
# PYTEST_ADDOPTS to the tests. A test that fails, hangs or crashes is named, and the rest goes on.
set -uo pipefail
cd "$(dirname "$0")/.." || exit
export PYTHONUNBUFFERED=1 XLA_PYTHON_CLIENT_PREALLOCATE=false

if nvidia-smi -L >/dev/null 2>&1; then
  workers=auto chosen='(mosaic_gpu or cudnn or _kernels.py) and not mosaic_tpu and not test_tpu_ and not _lower'
else
  workers=1 chosen='mosaic_tpu' # only one process can hold a TPU
fi
python -m pytest -p benchmarks.chip_plugin -n $workers --maxprocesses 16 --max-worker-restart 1000 --timeout 120 \
  --tb short -m 'not h100 and not tpu' -k "$chosen" tests/ops tests/training/test_kernels.py
tests=$?
python -m benchmarks.ops "$@" && exit $tests
