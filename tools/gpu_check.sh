#!/usr/bin/env bash
# Everything that needs a GPU, without nox or a network. Every check runs even if one fails.
# Needs torch, numpy, tqdm, pytest, pytest-timeout, hypothesis, pybind11, scikit-build-core,
# CMake, a C++ compiler, nvcc and compute-sanitizer. The checkpoint tests also need safetensors.
set -u
cd "$(dirname "$0")/.."
site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT
failed=()

check() {
  printf '\n== %s\n' "$1"
  "${@:2}" || failed+=("$1")
}

ZPP_CUDA=1 python -m pip install --quiet --no-index --no-deps --no-build-isolation --target "$site" \
  packages/zpp-quant || exit
export PYTHONPATH=$site
for name in core comm optim train; do PYTHONPATH+=:$PWD/packages/zpp-$name/src; done

check "a GPU" python -c 'import torch; print(torch.__version__, torch.cuda.get_device_name())'
# These two files have no CUDA tests, and import packages that may be missing.
tests=(python -m pytest -q -m cuda --ignore-glob '*/test_formats.py' --ignore-glob '*/test_packing.py')
check "CUDA tests" env ZPP_TEST_HUGE=1 "${tests[@]}"
# Without the caching allocator, the sanitizer knows where each tensor ends.
for tool in memcheck racecheck; do
  check "compute-sanitizer $tool" env PYTORCH_NO_CUDA_MEMORY_CACHING=1 \
    compute-sanitizer --tool $tool --kernel-name kns=zpp --error-exitcode 1 \
    python -m pytest -q packages/zpp-quant/tests/test_quantize_cuda.py -k run_cuda
done
check "kernel benchmark" python tools/bench_kernels.py --device cuda --only copy
check "optimizer benchmark" python tools/bench_optimizer.py --device cuda
check "one-rank NCCL training" python -c \
  'import sys; from zpp_train._cli.main import main; sys.exit(main())' \
  train --nodes 1 --ranks-per-node 1 --weights int4 --gradients int4

if ((${#failed[@]})); then
  printf 'FAILED: %s\n' "${failed[@]}"
  exit 1
fi
echo "All GPU checks passed."
