"""The memory through which ranks sum their rows for a norm, and the sums that fit it."""

MOST_TOKENS = 128
ONE_SHOT_TOKENS = 16  # up to here, every rank sends its rows to all the others
ROW_BYTES = 16 << 10
HEADER_BYTES = 4 * 4 * MOST_TOKENS
RANKS = (2, 4, 8)


def mailbox_bytes(ranks: int) -> int:
    """Of each rank's. It starts as zeros."""
    return HEADER_BYTES + 2 * ranks * MOST_TOKENS * ROW_BYTES


def fits(tokens: int, row_bytes: int) -> bool:
    return 0 < tokens <= MOST_TOKENS and row_bytes <= ROW_BYTES
