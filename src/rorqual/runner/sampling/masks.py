"""A grammar's token masks, for every node of a speculation tree.

Matchers work on threads, and a step waits for them only briefly. A node whose mask is late gets
zeros, so its row emits nothing there and asks again in the next step.
"""

import functools
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLTokenizer
from numpy.typing import NDArray

from rorqual.config.deployment import Deployment
from rorqual.text.grammar import UNFINISHABLE, matcher, matcher_tokenizer, reason_of
from rorqual.text.tokenizer import Tokenizer, eos_ids

Mask = NDArray[np.int32]
Path = tuple[int, ...]  # tokens that a grammar would consume, beyond those already emitted

_WAIT = 0.004  # seconds in a step, plus the following for each mask
_WAIT_PER_MASK = 0.0001
_SLOW_SECONDS = 0.005  # of CPU, for one mask
_COSTLY_SECONDS = 0.1  # of CPU, for all that one lexer has done
_TOKENS_AT_ONCE = 512  # since a matcher keeps the GIL while it takes them
_THREADS = 32  # started on demand; enough that slow grammars leave some for the rest


class CompiledGrammar:
    """Its matchers share a lexer, which keeps a state for every token that any has weighed.

    A full lexer fails them all. A new one needs only the states of the text that was written.
    A lexer grows with its work and never shrinks, so a costly one goes when its last request ends.
    """

    def __init__(
        self, tokenizer: LLTokenizer | None, pool: ThreadPoolExecutor, grammar: str
    ) -> None:
        self._tokenizer, self._pool, self._grammar = tokenizer, pool, grammar
        self._start: LLMatcher | None = None
        self._jobs: deque[tuple[Callable[[], None], Future[None]]] = deque()  # the first is running
        self._changing = threading.Lock()
        self._requests = 0
        self._seconds = 0.0

    def join(self) -> None:
        self._requests += 1

    def leave(self) -> None:
        self._requests -= 1
        # A job that is still running may yet make it costly.
        if not self._requests and (self._jobs or self._seconds > _COSTLY_SECONDS):
            self.submit(self._forget_if_costly)

    def submit(self, job: Callable[[], None]) -> Future[None]:
        """Its jobs take turns on one thread, and must not raise.

        A matcher that waited for the lexer would keep the GIL, and so stop every request's steps.
        """
        done: Future[None] = Future()
        with self._changing:
            self._jobs.append((job, done))
            if len(self._jobs) == 1:
                self._pool.submit(self._run_jobs)
        return done

    def _run_jobs(self) -> None:
        more = True
        while more:
            job, done = self._jobs[0]
            started = time.thread_time()
            job()
            self._seconds += time.thread_time() - started
            with self._changing:
                self._jobs.popleft()
                more = bool(self._jobs)
            done.set_result(None)

    def matcher(self) -> LLMatcher:
        if self._tokenizer is None:
            raise ValueError("there is no tokenizer")
        start = self._start = self._start or matcher(self._tokenizer, self._grammar)
        return start.deep_copy()

    def forget(self) -> None:
        self._start, self._seconds = None, 0

    def _forget_if_costly(self) -> None:
        if self._seconds > _COSTLY_SECONDS and not self._requests:
            self.forget()


class GrammarState:
    """One request's place in its grammar."""

    def __init__(self, grammar: CompiledGrammar) -> None:
        self.error: str | None = None
        self.known: dict[Path, Mask | None] = {}  # None where the path breaks the grammar
        self._grammar = grammar
        self._answer: list[int] = []
        self._job: Future[None] | None = None
        self._matcher: LLMatcher | None = None  # this and the next two belong to the running job
        self._consumed = 0
        self._executor: LLExecutor | None = None  # set once the grammar has proved slow
        grammar.join()

    def close(self) -> None:
        self._grammar.leave()

    def advance(self, tokens: list[int]) -> None:
        self._answer += tokens
        self.known = {}

    def work_out(self, paths: list[Path]) -> Future[None] | None:
        """Starts filling `known`, unless that is done or an earlier job is still running."""
        missing = [path for path in paths if path not in self.known]
        if not missing or self.error or (self._job and not self._job.done()):
            return None
        fill = functools.partial(self._fill, self.known, len(self._answer), missing)
        self._job = self._grammar.submit(fill)
        return self._job

    def _fill(self, known: dict[Path, Mask | None], emitted: int, paths: list[Path]) -> None:
        try:
            if self._match(known, emitted, paths):
                self._grammar.forget()
                self._matcher, self._consumed = None, 0
                if problem := self._match(known, emitted, paths):
                    self.error = f"{UNFINISHABLE}: {problem}"
        except BaseException as error:  # even a panic in Rust fails this request alone
            self.error = f"the grammar failed: {error}"

    def _match(self, known: dict[Path, Mask | None], emitted: int, paths: list[Path]) -> str | None:
        """Returns the matcher's complaint, if it has one."""
        matcher = self._matcher = self._matcher or self._grammar.matcher()
        for start in range(self._consumed, emitted, _TOKENS_AT_ONCE):
            self._consume(matcher, self._answer[start : min(start + _TOKENS_AT_ONCE, emitted)])
        self._consumed = emitted
        for path in paths:
            if known is not self.known:  # the request has moved on
                break
            mask = self._mask_after(matcher, path) if _allows(known, path) else None
            if matcher.is_error():
                return reason_of(matcher.get_error())
            known[path] = mask
        return None

    def _mask_after(self, matcher: LLMatcher, path: Path) -> Mask:
        if path:
            self._consume(matcher, list(path))
        started = time.thread_time()
        mask = np.frombuffer(matcher.compute_bitmask(), np.int32)
        if not self._executor and time.thread_time() - started > _SLOW_SECONDS:
            self._executor = LLExecutor(1)
        if path:
            matcher.rollback(len(path))
        return mask

    def _consume(self, matcher: LLMatcher, tokens: list[int]) -> None:
        """A token can take as long as the mask that allowed it, and a matcher keeps the GIL for it.

        An executor lets go of the GIL, but only if it has two matchers or more.
        """
        if not self._executor:
            matcher.consume_tokens(tokens)
            return
        idle = LLMatcher(_bytes_tokenizer(), LLMatcher.grammar_from_regex("a*"), log_level=0)
        for token in tokens:
            self._executor.consume_token_par([(matcher, token), (idle, ord("a"))])


class MaskBuilder:
    def __init__(self, deployment: Deployment) -> None:
        tokenizer = Tokenizer.of(deployment)
        self.eos_ids = eos_ids(deployment, tokenizer)
        self._tokenizer: LLTokenizer | None = None
        if tokenizer:
            self._tokenizer = matcher_tokenizer(tokenizer, self.eos_ids)
        self._words = -(-deployment.model.vocab_size // 32)
        pool = ThreadPoolExecutor(_THREADS, thread_name_prefix="grammar")
        self._compiled = functools.lru_cache(64)(
            functools.partial(CompiledGrammar, self._tokenizer, pool)
        )

    def open(self, grammar: str) -> GrammarState:
        """It starts compiling at once."""
        state = GrammarState(self._compiled(grammar))
        state.work_out([()])
        return state

    def masks(self, trees: list[tuple[GrammarState, list[int], list[int]]]) -> list[Mask]:
        """For each tree, given as its tokens and their parents: what may follow each node."""
        walks = [self._paths(tokens, parents) for _, tokens, parents in trees]
        jobs, patience = [], _WAIT
        for (state, _, _), paths in zip(trees, walks):
            distinct = list(dict.fromkeys(path for path in paths if path is not None))
            if job := state.work_out(distinct):
                jobs.append(job)
                patience += _WAIT_PER_MASK * len(distinct)
        wait(jobs, patience)

        masks = [np.zeros((len(paths), self._words), np.int32) for paths in walks]
        for (state, _, _), paths, mask in zip(trees, walks, masks):
            for path, words in zip(paths, mask):
                if path is not None and (known := state.known.get(path)) is not None:
                    words[:] = known[: self._words]
        return masks

    def _paths(self, tokens: list[int], parents: list[int]) -> list[Path | None]:
        """The drafts down to each node, or None if no run can go on past it. Parents come first."""
        paths: list[Path | None] = [()]
        for token, parent in zip(tokens[1:], parents[1:]):
            above = paths[parent]
            paths.append(None if above is None or token in self.eos_ids else (*above, token))
        return paths


@functools.cache
def _bytes_tokenizer() -> LLTokenizer:
    return LLTokenizer("byte")


def _allows(known: dict[Path, Mask | None], path: Path) -> bool:
    if not path:
        return True
    mask, (word, bit) = known.get(path[:-1]), divmod(path[-1], 32)
    return mask is not None and 0 <= word < len(mask) and bool(mask[word] >> bit & 1)
