"""Trains a rank-8 LoRA on the answers of a JSONL of chats: finetune.py MODEL EXAMPLES FOLDER.

The fine-tuning guide's stand-in for your own trainer.
"""

import json
import sys
from pathlib import Path

import transformers
from peft import LoraConfig, get_peft_model

base, examples, folder = sys.argv[1:]
transformers.set_seed(0)
tokenizer = transformers.AutoTokenizer.from_pretrained(base)
model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype="float32")


def encoded(line: str) -> dict[str, list[int]]:
    *asked, answer = json.loads(line)["messages"]
    prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
    wanted = tokenizer.encode(answer["content"] + tokenizer.eos_token, add_special_tokens=False)
    return {"input_ids": prompt + wanted, "labels": [-100] * len(prompt) + wanted}


transformers.Trainer(
    get_peft_model(model, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")),
    transformers.TrainingArguments(
        folder, max_steps=48, save_steps=24, learning_rate=2e-3, warmup_steps=4, logging_steps=8
    ),
    data_collator=transformers.DataCollatorForSeq2Seq(tokenizer),
    train_dataset=[encoded(line) for line in Path(examples).read_text("utf-8").splitlines()],
    processing_class=tokenizer,
).train()
