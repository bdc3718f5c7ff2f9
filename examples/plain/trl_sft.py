"""Fine-tune a language model on completions with TRL's SFTTrainer. Start it with torchrun."""

import argparse

import datasets
import peft
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel
from trl import SFTConfig, SFTTrainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", help="a folder or a name on the Hub; by default a tiny, new model")
parser.add_argument("--data", help="a data set that TRL can read; by default a list of sums")
parser.add_argument("--output", default="runs/trl_sft")
parser.add_argument("--steps", type=int, default=50)
parser.add_argument("--lr", type=float, default=1e-3)
parser.add_argument("--bf16", action="store_true")
parser.add_argument("--lora", action="store_true", help="train an adapter alone")
options = parser.parse_args()
transformers.set_seed(0)

if options.model:
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype="float32")
else:
    tokens = ["<|endoftext|>", *sorted(ByteLevel.alphabet())]
    tokenizer = transformers.GPT2Tokenizer({token: at for at, token in enumerate(tokens)}, [])
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, vocab_size=len(tokens))
    model = transformers.LlamaForCausalLM(config)

if options.data:
    data = datasets.load_dataset(options.data, split="train")
else:
    data = datasets.Dataset.from_list(
        [
            {"prompt": f"{a} + {b} =", "completion": f" {a + b}"}
            for a in range(12)
            for b in range(12)
        ]
    )

args = SFTConfig(
    options.output,
    max_steps=options.steps,
    learning_rate=options.lr,
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    logging_steps=1,
    bf16=options.bf16,
    use_cpu=not torch.cuda.is_available(),
)
lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear") if options.lora else None
trainer = SFTTrainer(
    model,
    args,
    train_dataset=data,
    processing_class=tokenizer,
    peft_config=lora,
)
trainer.train()
trainer.save_model()
