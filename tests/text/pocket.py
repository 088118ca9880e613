"""pocket-r1's tokenizer, and one with Qwen's markers added."""

import shutil

import tokenizers

from rorqual.text.tokenizer import Tokenizer
from tests.data import POCKET

VOCAB = 1664
TOKENIZER = Tokenizer(POCKET, VOCAB)


def with_tokens(folder, *tokens):
    backend = tokenizers.Tokenizer.from_file(str(POCKET / "tokenizer.json"))
    backend.add_tokens(list(tokens))
    backend.save(str(folder / "tokenizer.json"))
    shutil.copy(POCKET / "tokenizer_config.json", folder)
    return Tokenizer(folder, VOCAB)


def spelled_out(text):
    """`text` as one token for each byte, so that even a marker is plain text."""
    return [TOKENIZER.token_bytes.index(bytes([byte])) for byte in text.encode()]
