"""Jobs as users of transformers and peft write them. The tests copy this file into a project, beside tiny models."""

import csv
import functools

import peft
import torch
import transformers
from torch import nn
from transformers import AutoModelForSequenceClassification, AutoTokenizer


def tokenize(tokenizer, texts):
    return tokenizer(texts, padding=True, return_tensors="pt")


def extended_tokenizer():
    """It differs from the one that the model's name gives."""
    tokenizer = AutoTokenizer.from_pretrained("bert")
    tokenizer.add_tokens(["mine"])
    return tokenizer


@functools.cache
def shared_tokenizer():
    return extended_tokenizer()


def classifier(num_labels, pretrained="bert"):
    return AutoModelForSequenceClassification.from_pretrained(pretrained, num_labels=num_labels)


def lora(num_labels, change=None, pretrained="bert", adapter="default"):
    base = classifier(num_labels, pretrained)
    if change == "no source":
        base = type(base)(base.config)
        base.name_or_path = ""
    elif change == "resized":
        base.resize_token_embeddings(40, mean_resizing=False)
    config = peft.LoraConfig(task_type="SEQ_CLS", r=2, target_modules=["query"])
    if change == "add_adapter":
        base.add_adapter(peft.LoraConfig(target_modules=["query"], modules_to_save=["classifier"]))
        return base
    if change == "prompt":
        config = peft.PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=2)
    model = peft.get_peft_model(base, config, adapter)
    if change == "trained norm":
        base.bert.embeddings.LayerNorm.requires_grad_(True)
    return model


def replaced_head(num_labels):
    model = classifier(num_labels)
    model.classifier = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, num_labels))
    return model


def shortened(num_labels):
    model = classifier(num_labels)
    del model.bert.encoder.layer[1]
    return model


def plain_lora(in_features, num_labels):
    return peft.get_peft_model(nn.Sequential(nn.Linear(in_features, num_labels)), peft.LoraConfig(target_modules=["0"]))


class Wrapper(nn.Module):
    def __init__(self, num_labels, pretrained="bert", adapted=False):
        super().__init__()
        self.tokenizer = extended_tokenizer()
        self.inner = (lora if adapted else classifier)(num_labels, pretrained=pretrained)

    def forward(self, text):
        return self.inner(**tokenize(self.tokenizer, text)).logits


class LogSoftmax(Wrapper):
    def forward(self, text):
        return super().forward(text).log_softmax(-1)


class Cooled(Wrapper):
    def forward(self, text):
        return super().forward(text) / 0.1


class OwnHead(nn.Module):
    def __init__(self, num_labels, towers=1):
        super().__init__()
        self.tokenizer = extended_tokenizer()
        self.towers = nn.ModuleList(transformers.AutoModel.from_pretrained("bert") for _ in range(towers))
        self.head = nn.Linear(8, num_labels)

    def forward(self, text):
        return self.head(sum(tower(**tokenize(self.tokenizer, text)).pooler_output for tower in self.towers))


class Unpadded(nn.Module):
    def __init__(self, num_labels):
        super().__init__()
        self.inner = classifier(num_labels)

    def forward(self, text):
        return self.inner(text, attention_mask=text != 0)


class Tokens:
    """A table's field."""

    def fit(self, values):
        return None

    def encode(self, values, state):
        return shared_tokenizer()(values, padding="max_length", max_length=8)["input_ids"]


def rows():
    with open("rows.csv") as file:
        return [{"text": row["text"], "label": row["label"]} for row in csv.DictReader(file)]


def tokenized(tokenizer=None):
    tokenizer = tokenizer or AutoTokenizer.from_pretrained("bert")
    options = {"padding": "max_length", "max_length": 8, "return_token_type_ids": False}
    return [
        {key: torch.tensor(ids) for key, ids in tokenizer(row["text"], **options).items()} | {"label": row["label"]}
        for row in rows()
    ]


def numbered():
    return [example | {"label": row % 3} for row, example in enumerate(tokenized())]


def multi_hot():
    return [example | {"label": torch.tensor([1.0, row % 2, 0])} for row, example in enumerate(tokenized())]


def tagged():
    return [example | {"label": example["input_ids"] % 3} for example in tokenized()]


def tagging(model, batch):
    return model(batch["input_ids"], batch["attention_mask"], labels=batch["label"]).loss


class Tokenized:
    def __init__(self):
        self.tokenizer = extended_tokenizer()
        self.examples = tokenized(self.tokenizer)

    def __len__(self):
        return len(self.examples)

    def __getitem__(self, row):
        return self.examples[row]


class Collate:
    def __init__(self):
        self.tokenizer = extended_tokenizer()

    def __call__(self, examples):
        return collate_with(examples, self.tokenizer)


def collate(examples):
    return collate_with(examples, shared_tokenizer())


def collate_with(examples, tokenizer):
    labels = {"label": [example["label"] for example in examples]} if "label" in examples[0] else {}
    return {**tokenize(tokenizer, [example["text"] for example in examples]), **labels}
