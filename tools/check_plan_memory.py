"""Compare the memory that `zpp plan` predicts with the peak of `zpp train`. Exits with 1 on a miss.

It downloads two small models, and makes others with random weights.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from zpp_train._cli.train.hugging_face import download

sys.path.insert(0, str(Path(__file__).parent.parent / "testing"))
import ranks
from peaks import Case, save_random_model

TOLERANCE = 0.1
INT8, NF4, AGAIN = "--lora --frozen int8", "--lora --frozen nf4", "--activation-checkpointing"
# In place of bf16, whose products take minutes on many CPUs.
FP32 = "--precision fp32"
# Llama 3 70B at a sixteenth of its width, and with a fifth of its blocks.
LLAMA = {"hidden_size": 512, "intermediate_size": 1792, "num_hidden_layers": 16}
LLAMA |= {"num_attention_heads": 8, "num_key_value_heads": 1, "vocab_size": 8016}
MIXTRAL = LLAMA | {"num_hidden_layers": 4, "num_local_experts": 8}


def cases(folder: Path) -> list[tuple[str, Case]]:
    smol, gpt = download("HuggingFaceTB/SmolLM2-135M-Instruct"), download("distilbert/distilgpt2")
    llama = save_random_model(folder / "llama", "llama", **LLAMA)
    mixtral = save_random_model(folder / "mixtral", "mixtral", **MIXTRAL)
    return [
        ("SmolLM2", Case(smol, f"{INT8} {FP32}", sizes=(2,))),
        ("SmolLM2", Case(smol, f"{NF4} {AGAIN} {FP32}", sizes=(1,))),
        ("distilgpt2", Case(gpt, f"{INT8} {FP32}", "local", sizes=(2, 1), context=128)),
        ("Llama", Case(llama, INT8, sizes=(2,), context=128)),
        ("Llama", Case(llama, f"{INT8} {AGAIN} {FP32}", "world")),
        ("Llama", Case(llama, f"{INT8} --lora-rank 64 {AGAIN} {FP32}", sizes=(2, 1))),
        ("Llama", Case(llama, FP32, context=128)),
        ("Llama", Case(llama, f"{AGAIN} {FP32}", "world", context=128)),
        ("Mixtral", Case(mixtral, INT8, sizes=(2,), context=128)),
        ("Mixtral", Case(mixtral, f"{NF4} {AGAIN} {FP32}", sizes=(2,))),
        ("Llama", Case(llama, FP32, "stage 2", context=128)),
        ("SmolLM2", Case(smol, f"{INT8} {AGAIN} {FP32}", "stage 2", sizes=(2,))),
        ("SmolLM2", Case(smol, f"{INT8} {FP32}", sizes=(2,), backend="gloo")),
        ("Llama", Case(llama, f"{INT8} {AGAIN} {FP32}", context=1024, sizes=(2,), backend="gloo")),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", type=int, help="from 1 (default: all)")
    rows, errors = parser.parse_args().rows, []
    with tempfile.TemporaryDirectory() as folder, ranks.reused():
        os.environ["ZPP_CACHE"] = str(Path(folder, "cache"))
        for row, (name, case) in enumerate(cases(Path(folder)), 1):
            if rows and row not in rows:
                continue
            planned, measured = case.planned_bytes(), case.measured_bytes(Path(folder))
            errors.append(planned / measured - 1)
            print(
                f"{row:>2} {name}, {case.options or 'all trained'}, {case.layout}, "
                f"{'+'.join(map(str, case.sizes))} ranks, {case.context} tokens, {case.backend}: "
                f"measured {measured / 1e6:.1f} MB, planned {errors[-1]:+.1%}",
                flush=True,
            )
    return 0 if all(abs(error) <= TOLERANCE for error in errors) else 1


if __name__ == "__main__":
    sys.exit(main())
