"""A prompt as tokens: by the model's own tokenizer, or else by an estimate."""

import re
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from d2flops.errors import InputError

# BERT's and CLIP's tokenizers make about one token of seven letters, and one of any other sign.
_PIECE = re.compile(r"[a-z]{1,7}|\S")


class SpecialTokens(NamedTuple):
    """The ids that a model itself looks for, which an estimate must therefore have."""

    start: int
    end: int
    full_stop: int | None = None


class Tokens(NamedTuple):
    """Token ids and their attention mask, with one row for each text."""

    ids: torch.Tensor
    mask: torch.Tensor
    #: How many tokens each text had before it was cut.
    lengths: list[int]


class Tokenizer:
    """Wraps the model's `own` tokenizer, or estimates the tokens if that is None."""

    def __init__(self, own: Any, vocabulary: int, special: SpecialTokens | None = None) -> None:
        self._own, self._vocabulary = own, vocabulary
        self._special = special or SpecialTokens(vocabulary - 2, vocabulary - 1)  # CLIP's
        #: The number of tokens is then a guess, and their ids mean nothing.
        self.estimates = own is None

    def longest(self, limit: int) -> int:
        """The most tokens of a text: the model's `limit`, or the tokenizer's if that is lower."""
        return min(limit, getattr(self._own, "model_max_length", limit))

    def encode(self, texts: Sequence[str], length: int | None = None) -> Tokens:
        """Tokenize, and pad or cut to `length` or the longest. A cut text keeps its end token."""
        rows = list(map(self._ids, texts))
        width = length or max(map(len, rows))
        padding = getattr(self._own, "pad_token_id", None) or 0
        ids = torch.full((len(rows), width), padding, dtype=torch.int64)
        mask = torch.zeros_like(ids)
        for index, row in enumerate(rows):
            kept = row if len(row) <= width else [*row[: width - 1], row[-1]]
            ids[index, : len(kept)], mask[index, : len(kept)] = torch.tensor(kept), 1
        if (highest := int(ids.max())) >= self._vocabulary:
            raise InputError(
                f"The tokenizer gives the id {highest:,}, but the model's vocabulary has "
                f"{self._vocabulary:,} tokens. Use the tokenizer that it was made for."
            )
        return Tokens(ids, mask, list(map(len, rows)))

    def _ids(self, text: str) -> list[int]:
        if self._own is not None:
            return list(self._own(text, verbose=False)["input_ids"])
        start, end, full_stop = self._special
        words = [
            full_stop if piece == "." and full_stop is not None else self._made_up_id(piece)
            for piece in _PIECE.findall(text.lower())
        ]
        # A vocabulary that is too small for a special token has padding in its place.
        return [token if token < self._vocabulary else 0 for token in (start, *words, end)]

    def _made_up_id(self, piece: str) -> int:
        """An id that is below the start and end tokens, and is not the padding's 0."""
        below = min(self._special.start, self._special.end, self._vocabulary)
        return 1 + zlib.crc32(piece.encode(errors="replace")) % max(below - 1, 1)
