"""A tokenizer built on Arrow's kernels. A text becomes its words in order, then its bigrams, then its word prefixes.

Bigrams and prefixes let an average of embeddings see word order and word forms. They come last, so that a text
that is cut to its column's length loses them before it loses a word.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.data.schema import PAD

UNKNOWN = 1
RESERVED = ("<pad>", "<unknown>")
MAX_VOCABULARY = 50_000
MAX_LENGTH = 1024
UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]"
"""Scripts that put no spaces between words. Each of their characters is a token."""
_PREFIX_LENGTHS = (3, 5)
_BLOCK_BYTES = 1 << 24
"""Tokens take some twenty times the memory of their text, so much text is fitted in blocks of about this size."""


def fit_vocabulary(columns: Sequence[pa.Array]) -> tuple[str, ...]:
    """The commonest tokens. Those seen once stay unknown, so that training meets unknown words too."""
    found = [pc.value_counts(tokens) for texts in columns for block in _blocks(texts) for tokens, _ in _tokens(block)]
    counts = pa.Table.from_struct_array(pa.concat_arrays(found)).group_by("values").aggregate([("counts", "sum")])
    counts = counts.rename_columns({"counts_sum": "counts"})
    counts = counts.filter(pc.field("counts") >= 2).sort_by([("counts", "descending"), ("values", "ascending")])
    return (*RESERVED, *counts["values"][: MAX_VOCABULARY - len(RESERVED)].to_pylist())


def fit_length(texts: pa.Array, vocabulary: pa.Array) -> tuple[int, float]:
    """A length that nearly all texts fit into, and the fraction of them that do not."""
    lengths = np.concatenate(
        [np.bincount(_ids(block, vocabulary)[1], minlength=len(block)) for block in _blocks(texts)]
    )
    length = int(np.clip(np.quantile(lengths, 0.99, method="higher"), 1, MAX_LENGTH))
    return length, float((lengths > length).mean())


def encode_texts(texts: pa.Array, vocabulary: pa.Array, length: int) -> np.ndarray:
    ids, rows = _ids(texts, vocabulary)
    positions = np.arange(len(rows)) - np.searchsorted(rows, np.arange(len(texts)))[rows]
    fits = positions < length
    encoded = np.full((len(texts), length), PAD, np.int16 if len(vocabulary) <= 2**15 else np.int32)
    encoded[:, 0] = UNKNOWN  # an empty text is one unknown word, so that no pooling divides by zero
    encoded[rows[fits], positions[fits]] = ids[fits]
    return encoded


def _blocks(texts: pa.Array) -> Iterator[pa.Array]:
    rows = max(len(texts) * _BLOCK_BYTES // max(texts.nbytes, 1), 1024)
    return (texts[start : start + rows] for start in range(0, len(texts), rows))


def _ids(texts: pa.Array, vocabulary: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Every token's id and row, sorted by row. Unknown bigrams and prefixes are dropped."""
    kinds = _tokens(texts)
    ids = np.concatenate([pc.index_in(tokens, vocabulary).fill_null(UNKNOWN).to_numpy() for tokens, _ in kinds])
    rows = np.concatenate([rows for _, rows in kinds])
    kept = np.flatnonzero((ids != UNKNOWN) | (np.arange(len(ids)) < len(kinds[0][0])))
    kept = kept[np.argsort(rows[kept], kind="stable")]
    return ids[kept], rows[kept]


def _tokens(texts: pa.Array) -> list[tuple[pa.Array, np.ndarray]]:
    """The words, the bigrams and the prefixes of each length, as pairs of tokens and their row numbers."""
    texts = pc.utf8_slice_codeunits(texts.cast(pa.large_string()).fill_null(""), 0, 16 * MAX_LENGTH)
    texts = pc.utf8_lower(pc.utf8_normalize(texts, "NFKC"))
    lists = pc.utf8_split_whitespace(pc.replace_substring_regex(texts, rf"({UNSPACED}|[^\pL\pM\pN\s])", r" \1 "))
    filled = pc.not_equal(lists.flatten(), "")
    words, rows = lists.flatten().filter(filled), pc.list_parent_indices(lists).filter(filled).to_numpy()
    space, dash, nothing = (pa.scalar(text, pa.large_string()) for text in (" ", "-", ""))
    same_row = rows[:-1] == rows[1:]
    pairs = pc.binary_join_element_wise(words[:-1], words[1:], space).filter(same_row)
    kinds = [(words, rows), (pairs, rows[1:][same_row])]
    for size in _PREFIX_LENGTHS:
        long = pc.utf8_length(words).to_numpy() >= size
        prefixes = pc.utf8_slice_codeunits(words.filter(long), 0, size)
        kinds.append((pc.binary_join_element_wise(prefixes, dash, nothing), rows[long]))
    return kinds
