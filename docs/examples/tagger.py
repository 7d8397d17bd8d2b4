"""Token tagging on CoNLL files, with bucketing and two validation sets: python -m runner experiment=tagger"""

from itertools import groupby

import torch
from torch import Tensor, nn
from torchmetrics import F1Score
from transformers import AutoTokenizer

import runner

IGNORED = -100


class Sentences:
    """Each line has a word and its tag, and an empty line ends a sentence. A word's first token carries the tag."""

    def __init__(self, path: str, pretrained: str, tags: list[str]) -> None:
        with open(path, encoding="utf-8-sig") as file:
            lines = [line.split() for line in file]
        self.sentences = [list(words) for is_word, words in groupby(lines, bool) if is_word]
        self.tokenizer, self.tags = AutoTokenizer.from_pretrained(pretrained), tags

    def __len__(self) -> int:
        return len(self.sentences)

    def __getitem__(self, row: int) -> dict[str, Tensor]:
        words = self.sentences[row]
        tokens = self.tokenizer([word[0] for word in words], is_split_into_words=True, truncation=True)
        labels = torch.full((len(tokens["input_ids"]),), IGNORED)
        for index, (_, *tag) in enumerate(words):
            if span := tokens.word_to_tokens(index):
                labels[span.start] = self.tags.index(tag[-1]) if tag else 0  # A file to predict has no tags.
        return {key: torch.tensor(tokens[key]) for key in ("input_ids", "attention_mask")} | {"labels": labels}


def pad(examples: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    fills = {"input_ids": 0, "attention_mask": 0, "labels": IGNORED}
    return {key: nn.utils.rnn.pad_sequence([row[key] for row in examples], True, fill) for key, fill in fills.items()}


class Tagging:
    def __init__(self, tags: list[str]) -> None:
        self.tags, self.f1 = tags, F1Score("multiclass", num_classes=len(tags), average="macro", ignore_index=IGNORED)

    def __call__(self, model: nn.Module, batch: dict[str, Tensor]) -> runner.Loss:
        output, labels = model(**batch), batch["labels"]
        words = (labels != IGNORED).sum()  # The loss is a mean over these, and not over the rows.
        return runner.Loss(output.loss, words, metrics={"f1": self.f1}, outputs=(output.logits.argmax(2), labels))

    def predict_step(self, model: nn.Module, batch: dict[str, Tensor]) -> list[str]:
        rows = zip(*self(model, batch).outputs, strict=True)
        return [" ".join(self.tags[tag] for tag in found[labels != IGNORED]) for found, labels in rows]
