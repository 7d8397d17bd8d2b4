"""A LoRA adapter on a pretrained language model: python -m runner experiment=lora"""

import csv

from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, PreTrainedTokenizerBase

from runner import Loss


def adapted(pretrained: str, rank: int) -> PeftModel:
    lora = LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, lora_dropout=0.05, fan_in_fan_out=True)
    return get_peft_model(AutoModelForCausalLM.from_pretrained(pretrained), lora)


def tickets(path: str, tokenizer: PreTrainedTokenizerBase) -> list:
    with open(path, newline="", encoding="utf-8-sig") as file:
        return [tokenizer(f"Customer: {row['text']}\nTeam: {row['category']}\n") for row in csv.DictReader(file)]


def next_token(model: PeftModel, batch: dict) -> Loss:
    """The loss is a mean over tokens, so micro-batches and ranks are weighted by how many they have."""
    return Loss(model(**batch).loss, weight=(batch["labels"][:, 1:] != -100).sum())
