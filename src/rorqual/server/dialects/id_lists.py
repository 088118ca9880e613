"""Fields that hold either token ids, or several prompts."""

from typing import Any

import msgspec

from rorqual.errors import RequestError


def is_batch(items: list[Any], field: str, expected: str) -> bool:
    """Whether each item is a whole prompt, and not one token."""
    batched = bool(items) and not isinstance(items[0], int)
    try:  # several times quicker than a loop over an agent's whole history
        msgspec.convert(items, list[str | list[Any]] if batched else list[int])
    except msgspec.ValidationError:
        raise RequestError(f"{field} must be {expected}", field) from None
    return batched
