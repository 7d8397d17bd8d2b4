"""A pretrained text encoder on a CSV file: python -m runner experiment=encoder"""

from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification, AutoTokenizer


class Classifier(nn.Module):
    """runner passes `num_labels` from the target, and the table's column `text` as a list of strings."""

    def __init__(self, pretrained: str, num_labels: int) -> None:
        super().__init__()
        self.tokenizer = AutoTokenizer.from_pretrained(pretrained)
        self.encoder = AutoModelForSequenceClassification.from_pretrained(pretrained, num_labels=num_labels)

    def forward(self, text: list[str]) -> Tensor:
        text = [cell or "" for cell in text]  # An empty cell is None.
        tokens = self.tokenizer(text, padding=True, truncation=True, return_tensors="pt")
        return self.encoder(**tokens.to(self.encoder.device)).logits
