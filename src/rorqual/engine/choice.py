"""One sequence's tokens, turned into what its caller sees."""

import time

from msgspec.structs import replace

from rorqual.engine.intake import Prepared
from rorqual.engine.reply import BlockWriter, FinishReason, Reply, pack_logprob
from rorqual.protocol.offer import Offer
from rorqual.protocol.request import Output
from rorqual.text.reply import ReplyReader
from rorqual.text.tokenizer import Tokenizer


class Choice:
    """Whichever end comes first in token order decides, and what follows it is dropped.

    What is new gathers in one delta until it is taken, so a slow reader costs no more than the
    reply itself.
    """

    def __init__(
        self, index: int, prepared: Prepared, tokenizer: Tokenizer | None, interval: int
    ) -> None:
        job, params = prepared.job, prepared.job.params
        self.request = prepared.request
        self.label, self.bootstrap = job.label, job.bootstrap
        self.offer: Offer | None = None
        self.unenforced = prepared.unenforced
        self.finish_reason: FinishReason | None = None
        self.has_news = False  # whether `take` would give anything
        self.tokens = self.cached_tokens = 0
        self.submitted_at = self.heard_at = time.monotonic()

        self._index = index
        self._interval = params.stream_interval or interval
        self._keep_stop = params.no_stop_trim
        self._thinking, self._reasoning_tokens = prepared.reading.thinking, 0
        self._verify_steps = self._preemptions = 0
        self._writer = BlockWriter()
        self._first: Reply | None = None
        self._delta = Reply(index=index, prompt_token_ids=self.request.prompt)
        self._reader = tokenizer and ReplyReader(tokenizer, prepared.reading, self._writer)

    def stop_after_prompt(self) -> None:
        """Another server writes the reply. A router joins the two's logprobs, so ours is empty."""
        self.request = replace(
            self.request, max_tokens=0, min_tokens=0, logprobs=None, constraint=None, exports=True
        )
        self._delta = Reply(index=self._index)

    def absorb(self, outputs: list[Output]) -> None:
        """Those of one step, or of several if this process has fallen behind."""
        last = outputs[-1]
        if (len(outputs) == 1 and len(last.tokens) < 2) or not self._add_plain(outputs):
            for output in outputs:
                self._add_each(output)
                if self.finish_reason:
                    return
        if len(self._delta.token_ids) >= self._interval:
            self.has_news = True
        if finish := last.finish:
            self.offer = last.offer
            self.finish(finish.reason, error=finish.message if finish.reason == "error" else None)

    def finish(
        self, reason: FinishReason, matched: int | str | None = None, error: str | None = None
    ) -> None:
        if self._reader:
            self._reader.finish(cut_short=reason != "stop")
            if self._reader.matched and reason in ("stop", "length"):
                reason, matched = "stop", self._reader.matched
        if reason == "stop" and self._writer.calls:
            reason = "tool_calls"
        self.finish_reason = self._delta.finish_reason = reason
        self.has_news = True
        self._delta.matched_stop, self._delta.error = matched, error

    def fail(self, error: str) -> None:
        self._reader = None  # it may be what failed
        self.finish("error", error=error)

    def take(self) -> list[Reply]:
        deltas = [self._first] if self._first else []
        self._first, self.has_news = None, False
        if self.finish_reason or len(self._delta.token_ids) >= self._interval:
            deltas.append(self._cut())
        return deltas

    def _add_plain(self, outputs: list[Output]) -> bool:
        """All their tokens at once. Adds nothing, and returns False, if one of them stands out."""
        thinking, request = self._thinking, self.request
        if not self.tokens or request.logprobs:
            return False
        tokens = [token for output in outputs for token in output.tokens]
        if thinking.end_id in tokens or thinking.exit_id in tokens:
            return False
        if not request.stop_token_ids.isdisjoint(tokens):
            return False
        if self._reader and not self._reader.feed_plain(tokens):
            return False
        self.tokens += len(tokens)
        self._delta.token_ids += tokens
        self._reasoning_tokens += len(tokens) * (thinking.phase == "reasoning")
        self._verify_steps += sum([output.verify_steps for output in outputs])
        self._preemptions += outputs[-1].preemptions
        return True

    def _add_each(self, output: Output) -> None:
        self._verify_steps += output.verify_steps
        self._preemptions += output.preemptions
        if output.cached_tokens is not None:
            self.cached_tokens = output.cached_tokens
        if output.prompt_logprobs:
            self._delta.packed_prompt_logprobs += map(pack_logprob, output.prompt_logprobs)
        for position, token in enumerate(output.tokens):
            if output.logprobs:
                self._delta.packed_logprobs.append(pack_logprob(output.logprobs[position]))
            self._add(token)
            if self.finish_reason:
                return
            if self.tokens == 1 and self.request.max_tokens > 1:
                self._first = self._cut()  # clients time the first token by its own event
                self.has_news = True

    def _add(self, token: int) -> None:
        self.tokens += 1
        self._delta.token_ids.append(token)
        is_stop = token in self.request.stop_token_ids
        thinking = self._thinking
        if not is_stop and thinking.phase != "answer":
            if thinking.phase == "reasoning" and token not in (thinking.end_id, thinking.exit_id):
                self._reasoning_tokens += 1  # as `after` would, without making a new state
            else:
                self._thinking = thinking.after(token)
        if self._reader and (self._keep_stop or not is_stop):
            self._reader.feed(token, armed=self.tokens >= self.request.min_tokens)
            if self._reader.matched:
                return self.finish("stop")
        if is_stop:
            self.finish("stop", token)

    def _cut(self) -> Reply:
        delta, self._delta = self._delta, Reply(index=self._index)
        delta.blocks = self._writer.take()
        delta.prompt_tokens = len(self.request.prompt)
        delta.completion_tokens = self.tokens
        delta.cached_tokens = self.cached_tokens
        delta.reasoning_tokens = self._reasoning_tokens
        delta.spec_verify_ct = self._verify_steps if self.tokens > 1 else 0
        delta.preemptions = self._preemptions
        return delta
