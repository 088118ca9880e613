"""Which keys each of a chunk's queries sees, where it does not see all those before it.

That is an int32 tensor [the batch's tokens, words]. Bit i % 32 of a token's word i // 32 is for
position i. A row covers whole tiles of keys, and may hold anything past its token's own position.
"""

import triton
import triton.language as tl


@triton.jit
def load_words(visible, stride, token, exists, position, KEYS: tl.constexpr):
    """For the tile of keys that starts at `position`: a tuple of words, each for every token."""
    words = ()
    if visible is not None:
        row = visible + (token * stride + position // 32)
        for word in tl.static_range((KEYS + 31) // 32):
            bits = tl.load(row + word, exists, 0)
            words += (bits >> position % 32 if KEYS < 32 else bits,)  # type: ignore[assignment]
    return words


@triton.jit
def word_and_bit(words, key):
    """A token sees a key, counted from the tile's start, where these two have a bit in common."""
    word = words[0][:, None].broadcast_to(words[0].shape[0], key.shape[0])
    for nth in tl.static_range(1, len(words)):
        word = tl.where(key[None, :] // 32 == nth, words[nth][:, None], word)
    return word, (1 << key % 32)[None, :]
