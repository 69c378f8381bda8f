#!/usr/bin/env bash
# Builds, tests and benchmarks on a GPU with no network. Each part ends within eight minutes.
#   bench/gpu.sh quick
#   bench/gpu.sh [build] [test] [sanitize] [headline] [entry-points] [draws] [fit]
set -euo pipefail
cd "$(dirname "$0")/.."
export PYTHONUNBUFFERED=1
python=${PYTHON:-python3}
[ $# -gt 0 ] || set -- build test sanitize headline entry-points draws fit

run_python() { timeout 480 "$python" "$@"; }
run_tests() { run_python -m pytest -q -n "${WORKERS:-logical}" --dist worksteal "$@"; }

for part; do
  if [ "$part" != build ]; then
    "$python" -c 'import torch; assert torch.cuda.is_available(), "no GPU"'
  fi
  case $part in
    quick) "$0" build && run_tests tests/backends/test_gpu.py && "$0" headline ;;
    build)
      run_python -m pip install --quiet --no-index --no-build-isolation --no-deps \
        --ignore-requires-python --editable .
      ;;
    test)
      # Only what uses the GPU. The other tests need packages that may be missing here.
      run_tests tests/backends tests/ops tests/project/test_cuda_parity.py \
        -k 'triton or gpu or cuda or test_torch_integration'
      ;;
    sanitize)
      # memcheck finds stray accesses: without the caching allocator, one leaves its allocation.
      # racecheck finds races in shared memory only. The determinism test looks for others.
      for tool in memcheck racecheck; do
        PYTORCH_NO_CUDA_MEMORY_CACHING=1 timeout 240 compute-sanitizer --tool "$tool" \
          --error-exitcode 1 "$python" -m pytest -q tests/backends/test_gpu.py \
          -k no_host_synchronisation
      done
      ;;
    headline | entry-points | draws | fit)
      run_python -m bench.speed --device cuda --draws 36 --suites "$part"
      ;;
    *) echo "unknown part: $part" >&2 && exit 2 ;;
  esac
done
