"""Guesses at each sequence's next tokens, which the step then checks all at once.

A draft is accepted only if the model draws that same token, so drafts never change the text.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..ops.gpu import ngram_match
from ._runner import Runner
from ._sampler import Draw
from ._scheduler import Chunk

_LONGEST_NGRAM = 4


def draft_from_repeats(chunks: Sequence[Chunk]) -> None:
    """Drafts what followed the sequence's latest tokens the last time that they occurred."""
    for chunk in chunks:
        if not (most := chunk.most_drafts):
            continue
        sequence = chunk.sequence
        tokens = np.array(sequence.tokens)[None]
        drafts, count = np.zeros((1, 1 + most), np.int64), np.ones(1, np.int32)
        ngram_match(
            input_ids=tokens,
            input_ids_len=np.array([sequence.prompt_len]),
            pre_ids=tokens[:, sequence.prompt_len - 1 :],  # it counts new tokens from column 1
            step_idx=np.array([sequence.num_new]),
            draft_token_num=np.array([most], np.int32),
            draft_tokens=drafts,
            seq_lens_this_time=count,
            seq_lens_encoder=np.zeros(1, np.int32),
            seq_lens_decoder=np.array([chunk.start], np.int32),
            max_dec_len=np.array([sequence.request.max_tokens]),
            max_ngram_size=_LONGEST_NGRAM,
            max_draft_tokens=most,
        )
        chunk.drafts = drafts[0, 1 : count[0]].tolist()


def draft_from_model(runner: Runner, chunks: Sequence[Chunk]) -> None:
    """Drafts what a smaller model draws with the same seed, position and options.

    It reads all that the large model reads, into the same blocks of a cache of its own. So a shared
    prefix serves both.
    """
    context = runner.model.max_sequence_length  # it may be the shorter of the two
    chunks = [chunk for chunk in chunks if chunk.start < context]
    inputs = []
    for chunk in chunks:
        chunk.most_drafts = max(min(chunk.most_drafts, context - chunk.end), 0)
        start = chunk.start - chunk.sequence.lease.draft_lag
        inputs.append(Chunk(chunk.sequence, start, min(chunk.end, context)))
    while chunks:
        draws = [Draw(c.sequence, c.drafts) if c.most_drafts else None for c in chunks]
        tokens = runner.guess(inputs, draws)
        drafting = zip((chunk for chunk in chunks if chunk.most_drafts), tokens, strict=True)
        drafted = [(chunk, token) for chunk, token in drafting if token >= 0]
        for chunk, token in drafted:
            chunk.drafts.append(token)
        chunks = [chunk for chunk, _ in drafted if len(chunk.drafts) < chunk.most_drafts]
        inputs = [_latest_draft(chunk) for chunk in chunks]


def _latest_draft(chunk: Chunk) -> Chunk:
    position = chunk.end + len(chunk.drafts) - 1
    return Chunk(chunk.sequence, position, position, drafts=chunk.drafts[-1:])
