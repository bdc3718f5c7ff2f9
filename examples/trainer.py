"""Train a language model on a text with the Hugging Face Trainer. Start it with torchrun."""

import argparse
from pathlib import Path

import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel
from zpp_train import Trainer, TrainingArguments

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", help="a folder or a name on the Hub; by default a tiny, new model")
parser.add_argument("--data", help="a text file; by default a list of sums")
parser.add_argument("--output", default="runs/trainer")
parser.add_argument("--steps", type=int, default=50)
parser.add_argument("--lr", type=float, default=1e-3)
parser.add_argument("--bf16", action="store_true")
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

sums = "".join(f"{a} + {b} = {a + b}\n" for a in range(30) for b in range(30))
text = Path(options.data).read_text("utf-8") if options.data else sums
ids = torch.tensor(tokenizer(text).input_ids)
rows = [{"input_ids": row, "labels": row} for row in ids.unfold(0, 32, 32)]

args = TrainingArguments(
    options.output,
    max_steps=options.steps,
    learning_rate=options.lr,
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    logging_steps=1,
    bf16=options.bf16,
    use_cpu=not torch.cuda.is_available(),
)
trainer = Trainer(
    model,
    args,
    data_collator=transformers.default_data_collator,
    train_dataset=rows[16:],
    eval_dataset=rows[:16],
    processing_class=tokenizer,
)
trainer.train()
trainer.evaluate()
trainer.save_model()
