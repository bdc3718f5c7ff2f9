#!/usr/bin/env bash
# Everything that needs a GPU, without nox or a network. Every check runs even if one fails.
# Needs torch, numpy, tqdm, pytest, pytest-timeout, hypothesis, pybind11, scikit-build-core,
# CMake, a C++ compiler and compute-sanitizer.
set -u
cd "$(dirname "$0")/.."
site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT
failed=()

check() {
  printf '\n== %s\n' "$1"
  "${@:2}" || failed+=("$1")
}

python -m pip install --quiet --no-index --no-deps --no-build-isolation --target "$site" \
  packages/zpp-quant || exit
export PYTHONPATH=$site
for name in core comm optim train; do PYTHONPATH+=:$PWD/packages/zpp-$name/src; done

check "a GPU" python -c 'import torch; print(torch.__version__, torch.cuda.get_device_name())'
check "CUDA tests" python -m pytest -q -m cuda
check "compute-sanitizer" compute-sanitizer --error-exitcode 1 \
  python -m pytest -q -m cuda packages/zpp-quant
check "kernel benchmark" python tools/bench_kernels.py --device cuda
check "one-rank NCCL training" python -c \
  'import sys; from zpp_train._cli.main import main; sys.exit(main())' \
  train --nodes 1 --ranks-per-node 1 --weights int4 --gradients int4

if ((${#failed[@]})); then
  printf 'FAILED: %s\n' "${failed[@]}"
  exit 1
fi
echo "All GPU checks passed."
