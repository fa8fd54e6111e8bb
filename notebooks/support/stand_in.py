"""Stand-ins for two classes of ``transformers``, with random weights, so nothing is downloaded."""

import zlib
from types import SimpleNamespace
from typing import Any, Self

import torch
from torch import Tensor, nn

VOCABULARY_SIZE = 2048


class AutoTokenizer:
    """Hashes each word to a token id. The id 0 is padding."""

    @classmethod
    def from_pretrained(cls, name: str) -> Self:
        return cls()

    def __call__(self, texts: list[str], **options: Any) -> dict[str, Tensor]:
        hashes = [torch.tensor([zlib.crc32(w.encode()) for w in text.split()]) for text in texts]
        rows = [1 + row % (VOCABULARY_SIZE - 1) for row in hashes]
        input_ids = nn.utils.rnn.pad_sequence(rows, batch_first=True)
        return {"input_ids": input_ids, "attention_mask": (input_ids > 0).long()}


class AutoModel(nn.Module):
    """A random embedding of each token, with MiniLM's width."""

    def __init__(self) -> None:
        super().__init__()
        weight = torch.randn(VOCABULARY_SIZE, 384, generator=torch.Generator().manual_seed(0))
        self.embedding = nn.Embedding.from_pretrained(weight)

    @classmethod
    def from_pretrained(cls, name: str) -> Self:
        return cls()

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> SimpleNamespace:
        return SimpleNamespace(last_hidden_state=self.embedding(input_ids))
