"""Continuous batching on a paged cache: which tokens each step reads, and into which pages."""

import dataclasses

import numpy as np

import jaxseq as js

PAGE_SIZE = 16
MIN_CHUNK, MAX_CHUNK = 64, 512  # Tokens in a step that reads prompts.


@dataclasses.dataclass(eq=False)
class Request:
    id: int  # Its sample's number times the number of prompts, plus its prompt's index.
    tokens: list  # Its prompt, and then its answer.
    pages: list
    filled: int  # How many of the tokens are in its pages.

    @property
    def is_decoding(self):
        return len(self.tokens) == self.filled + 1


class Scheduler:
    """By default there are as many `pages` as a batch of the longest requests would fill."""

    def __init__(self, prompts, max_tokens, stop=(), max_batch_size=8, samples=1, pages=None):
        self.prompts, self.max_tokens, self.stop, self.samples = prompts, max_tokens, stop, samples
        self.requests = [Request(i, list(prompt), [], 0) for i, prompt in enumerate(prompts)]
        self.rows = self.admitted = min(max_batch_size, samples * len(prompts))
        self.width = -(-(max(map(len, prompts)) + max_tokens) // PAGE_SIZE)  # Of the page table.
        self.pages = self.rows * self.width if pages is None else pages
        if self.pages < self.width:
            raise SystemExit(
                f"The longest request needs {self.width} pages, but there are {pages}."
            )
        self.chunk = min(max(sum(map(len, prompts[: self.rows])), MIN_CHUNK), MAX_CHUNK)

    def next_step(self):
        """The page table, and each request's length so far, new tokens and id."""
        running = self.requests[: self.admitted]
        free = list(set(range(self.pages)).difference(*(r.pages for r in self.requests)))
        is_decoding = all(r.is_decoding for r in running)
        capacity = left = self.rows if is_decoding else max(self.chunk, self.rows)
        table, parts = np.zeros((self.rows, self.width), np.int32), [[]] * self.rows
        filled, ids = np.zeros((2, self.rows), np.int32)
        # Prompts go first, so that chunks are full. A request that gets no page waits.
        for i, r in sorted(enumerate(running), key=lambda x: x[1].is_decoding):
            end = min(len(r.tokens), r.filled + left, (len(r.pages) + len(free)) * PAGE_SIZE)
            r.pages += [free.pop() for _ in range(len(r.pages) * PAGE_SIZE, end, PAGE_SIZE)]
            table[i, : len(r.pages)], parts[i] = r.pages, r.tokens[r.filled : end]
            filled[i], ids[i], r.filled = r.filled, r.id, end
            left -= len(parts[i])
        if left == capacity:
            self._preempt()
            return self.next_step()
        return table, filled, js.from_list(parts, capacity=capacity), ids

    def _preempt(self):
        """All wait. The last that has pages frees them, and starts over once another has ended."""
        at = max(i for i, r in enumerate(self.requests) if r.pages)
        self.requests[at].pages, self.requests[at].filled = [], 0
        self.admitted = min(self.admitted, at)

    def _fork(self, first):
        """The other samples share the prompt's pages, except the last, in which they part."""
        ids = range(first.id, self.samples * len(self.prompts), len(self.prompts))[1:]
        at, shared = self.requests.index(first) + 1, (len(first.pages) - 1) * PAGE_SIZE
        self.requests[at:at] = [Request(i, [*first.tokens], first.pages[:-1], shared) for i in ids]

    def append(self, drawn):
        """Takes each row's next token. Yields the prompt's index and the answer of any that end."""
        for r, token in zip(self.requests[: self.admitted], drawn, strict=False):
            if r.filled < len(r.tokens):
                continue
            sample, index = divmod(r.id, len(self.prompts))
            start = len(self.prompts[index])
            if sample == 0 and r.filled == start:
                self._fork(r)
            r.tokens += [] if token in self.stop else [token]
            if token in self.stop or len(r.tokens) == start + self.max_tokens:
                self.requests.remove(r)
                self.admitted = self.rows
                yield index, r.tokens[start:]
