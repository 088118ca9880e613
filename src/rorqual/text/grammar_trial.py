"""Compiles one grammar, as a process of its own: a short one can overflow the compiler's stack.

Reads `[text, is_ebnf, vocab_size]` and writes `[grammar, error]`. It has less stack than a worker
does, so a grammar that passes here is safe there.
"""

import contextlib
import json
import re
import resource
import sys
import threading

from llguidance import LLMatcher, LLTokenizer
from llguidance.gbnf_to_lark import gbnf_to_lark

CPU_SECONDS = 10
_MEMORY_BYTES = 4 << 30
_STACK_BYTES = 1 << 20
_TOKEN = re.compile(r"<\[(\d{1,9})\]>")


def _compile(text: str, is_ebnf: bool, vocab_size: int) -> None:
    try:
        grammar = gbnf_to_lark(text) if is_ebnf else text
        # The model's tokens would take a second to load, so bytes and one marker stand in.
        stand_in = _TOKEN.sub(lambda m: "<[256]>" if int(m[1]) < vocab_size else m[0], grammar)
        matcher = LLMatcher(LLTokenizer("byte"), stand_in, log_level=0)
        matcher.compute_bitmask()
        json.dump([grammar, matcher.get_error()], sys.stdout)
    except Exception as error:  # the converter raises bare Exceptions
        json.dump(["", str(error)], sys.stdout)


if __name__ == "__main__":
    for limit, value in [
        (resource.RLIMIT_CORE, 0),
        (resource.RLIMIT_CPU, CPU_SECONDS),
        (resource.RLIMIT_AS, _MEMORY_BYTES),
    ]:
        with contextlib.suppress(ValueError):  # it is lower already
            resource.setrlimit(limit, (value, value))
    threading.stack_size(_STACK_BYTES)
    compiling = threading.Thread(target=_compile, args=json.load(sys.stdin))
    compiling.start()
    compiling.join()
