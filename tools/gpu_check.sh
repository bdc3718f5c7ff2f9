#!/bin/sh
# Checks this clone on the machine's GPUs, and writes one report. It needs only Python with torch.
# PYTHON names the interpreter, and --help lists the options.
root=$(cd "$(dirname "$0")/.." && pwd)
for name in core quant comm optim train; do
  PYTHONPATH=$root/packages/zpp-$name/src${PYTHONPATH:+:$PYTHONPATH}
done
export PYTHONPATH
exec "${PYTHON:-$(command -v python || echo python3)}" "$root/tools/gpu_check.py" "$@"
