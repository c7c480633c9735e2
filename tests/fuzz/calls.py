"""A random valid call of each op, as keyword arguments."""

import numpy as np

from fastdeploy.ops.gpu.for_layers import ACTIVATIONS, GATES
from tests.ops.test_linear import panels_of
from tests.ops.test_quantized import random_weight
from tests.ops.test_sample import pack_mask
from tests.parity import FLOATS, i32, i64


class Calls:
    """Each public method is named after an op."""

    def __init__(self, rng):
        self._rng = rng
        self._dtype = self._pick(*FLOATS)
        self._batch = self._pick(0, 1, 1, 2, 3, 3, 5)

    def _pick(self, *choices):
        return choices[self._rng.integers(len(choices))]

    def _width(self):
        return self._pick(1, 2, 3, 8, 16, 17, 33, 64, 100)

    def _vocab(self):
        return self._pick(1, 2, 7, 32, 63, 64, 65, 300, 1025, 2200)

    def _floats(self, *shape, dtype=None):
        return self._rng.normal(size=shape).astype(dtype or self._dtype)

    def _ints(self, low, high, *shape, dtype=np.int64):
        return self._rng.integers(low, high, shape, dtype)

    def _rows(self, low, high, dtype=np.int64):
        return self._ints(low, high, self._batch, dtype=dtype)

    def _reals(self, low, high):
        return self._rng.uniform(low, high, self._batch).astype(np.float32)

    def _flags(self, count):
        return self._rng.random(count) < 0.4

    def _lists(self, vocab):
        return self._ints(-2, vocab + 2, self._batch, self._pick(0, 1, 5, 70))

    def _step(self, width=6):
        """The lengths of a batch of prefill, decode and idle rows."""
        this = self._rows(0, width + 1, np.int32)
        is_prefill = self._flags(self._batch)
        return this, this * is_prefill, self._rows(0, 9, np.int32) * ~is_prefill

    def _lookup(self):
        shape = self._pick((), (0,), (7,), (70,), (2, 3), (2, 1, 4))
        weight = self._floats(self._pick(0, 1, 9, 40), self._width())
        return dict(ids=self._ints(-2, 12, *shape), weight=weight, vocab_start=self._pick(0, 0, 3))

    def embedding_gather(self):
        return self._lookup()

    def embedding_checked_ids(self):
        return dict(ids=np.asarray(abs(self._lookup()["ids"])), rows=self._pick(12, 2**40))

    def embedding_gather_backward(self):
        ids, weight, start = self._lookup().values()
        out_grad = self._floats(*ids.shape, weight.shape[1])
        padding = self._pick(None, 4)
        return dict(
            ids=ids, out_grad=out_grad, rows=len(weight), vocab_start=start, padding_idx=padding
        )

    def embedding_norms(self):
        return self._lookup() | dict(norm_type=self._pick(2.0, 1.0, 0.0, 3.5, np.inf, -np.inf))

    def embedding_renorm(self):
        return self.embedding_norms() | dict(max_norm=self._pick(0.0, 0.713, 2.71))

    def rebuild_padding(self):
        this, encoder, decoder = self._step()
        width, outputs = self._width(), np.where(encoder > 0, 1, this)
        offsets = i32(np.repeat(np.cumsum(6 - outputs) - (6 - outputs), outputs))
        return dict(
            tmp_out=self._floats(this.sum(), width),
            cu_seqlens_q=i32([0, *np.cumsum(this)]),
            seq_len_this_time=this,
            seq_lens_decoder=decoder,
            seq_lens_encoder=encoder,
            output_padding_offset=self._pick(None, offsets),
            first_token_out=self._pick(None, self._floats(self._batch, width)),
            max_input_length=6,
            enable_logprob=self._pick(False, True),
        )

    def get_padding_offset(self):
        this = self._step()[0]
        return dict(
            input_ids=self._ints(0, 99, self._batch, 6),
            cum_offsets=i32(np.cumsum(6 - this)),
            token_num=i64([this.sum()]),
            seq_lens_this_time=this,
        )

    def speculate_get_padding_offset(self):
        drafts = self._ints(0, 99, self._batch, self._pick(1, 3, 6))
        return self.get_padding_offset() | dict(
            draft_tokens=drafts, seq_lens_encoder=self._step()[1]
        )

    def speculate_get_seq_lens_output(self):
        this, encoder, decoder = self._step()
        return dict(seq_lens_this_time=this, seq_lens_encoder=encoder, seq_lens_decoder=decoder)

    def speculate_get_output_padding_offset(self):
        _, offsets, count, lengths = self.get_padding_offset().values()
        return dict(
            output_cum_offsets_tmp=offsets,
            out_token_num=count,
            seq_lens_output=lengths,
            max_seq_len=6,
        )

    def ngram_match(self):
        return self.speculate_get_seq_lens_output() | dict(
            input_ids=self._ints(0, 3, self._batch, 40),
            input_ids_len=self._rows(0, 41),
            pre_ids=self._ints(0, 3, self._batch, 12),
            step_idx=self._rows(0, 12),
            draft_token_num=self._rows(0, 5, np.int32),
            draft_tokens=self._ints(0, 9, self._batch, 5),
            max_dec_len=self._rows(0, 30),
            max_ngram_size=self._pick(0, 1, 3, 9),
            max_draft_tokens=4,
            token_budget=self._pick(0, 7, 128),
        )

    def get_token_penalty_multi_scores(self):
        vocab = self._vocab()
        prompts = self._lists(vocab)
        return dict(
            pre_ids=self._lists(vocab),
            prompt_ids=prompts,
            prompt_len=self._rows(0, prompts.shape[1] + 1),
            logits=self._floats(self._batch, vocab),
            penalty_scores=self._reals(0.5, 2).astype(self._dtype),
            frequency_scores=self._reals(-1, 1).astype(self._dtype),
            presence_scores=self._reals(-1, 1).astype(self._dtype),
            temperatures=self._reals(0.1, 2),
            bad_tokens=self._lists(vocab),
            cur_len=self._rows(-1, 5),
            min_len=self._rows(0, 5),
            eos_token_id=self._ints(0, vocab, 2),
        )

    def set_value_by_flags_and_idx(self):
        return self.speculate_get_seq_lens_output() | dict(
            pre_ids_all=self._ints(0, 9, self._batch, 4),
            input_ids=self._ints(10, 99, self._batch, 6),
            step_idx=self._rows(-1, 4),
            stop_flags=self._flags(self._batch),
        )

    def set_stop_value_multi_ends(self):
        return dict(
            topk_ids=self._ints(0, 5, self._batch, 1),
            stop_flags=self._flags(self._batch),
            seq_lens=self._rows(0, 2, np.int32),
            end_ids=self._ints(0, 5, 2),
            next_tokens=self._rows(0, 9),
            pre_ids=self._ints(0, 2, self._batch, 5),
            step_idx=self._rows(0, 6),
            stop_seqs=self._ints(0, 2, self._batch, 2, 3),
            stop_seqs_len=self._ints(0, 5, self._batch, 2, dtype=np.int32),
            beam_search=self._pick(False, True),
            prefill_one_step_stop=self._pick(False, False, True),
        )

    def update_inputs(self):
        slots = self._batch + self._pick(0, 2)
        return self.speculate_get_seq_lens_output() | dict(
            stop_flags=self._flags(slots),
            not_need_stop=self._flags(1),
            input_ids=self._ints(0, 9, self._batch, 3),
            stop_nums=self._ints(0, slots + 1, 1),
            next_tokens=self._rows(10, 99),
            is_block_step=self._flags(slots),
        )

    def sample(self):
        # A GPU has a kernel for a small top-k of a wide row with no edits.
        is_common = self._pick(False, False, False, True)
        vocab = self._pick(2112, 2118, 2301) if is_common else self._vocab()
        # Coarse values make ties.
        logits = (3 * self._rng.normal(size=(self._batch, vocab + 2))).round(self._pick(0, 1, 6))
        numbers = dict(
            temperature=self._reals(0, 2),
            top_k=self._rows(-1, self._pick(4, vocab + 2)),
            top_p=self._reals(0, 1),
            min_p=self._reals(0, 0.3),
            position=self._rows(0, 2**40),
            repetition_penalty=self._reals(0.5, 2),
            frequency_penalty=self._reals(-1, 1),
            presence_penalty=self._reals(-1, 1),
        )
        options = {k: v[0].item() if len(v) and self._pick(0, 1) else v for k, v in numbers.items()}
        options |= dict(prompt_ids=self._lists(vocab), output_ids=i32(self._lists(vocab)))
        masked = self._pick(self._batch, self._batch, 1), self._pick(vocab, vocab, (vocab + 1) // 2)
        options |= dict(bitmask=pack_mask(self._rng.random(masked) < 0.7))
        options = {name: value for name, value in options.items() if self._pick(0, 1)}
        if self._pick(0, 0, 1):
            ids = self._pick(self._lists(vocab), self._ints(0, vocab, 3))
            values = self._floats(*self._pick(ids.shape, ids.shape, (1, ids.shape[-1]), ()))
            options |= dict(bias_ids=ids, bias_values=values)
        if self._pick(0, 0, 1):
            options = {k: v for k, v in options.items() if k not in ("prompt_ids", "output_ids")}
            options |= dict(token_ids=self._ints(-1, vocab, self._batch, 30))
            options |= dict(
                prompt_lens=self._pick(4, self._rows(0, 9)), output_lens=self._rows(0, 25)
            )
        if is_common:
            options = {k: options[k] for k in ("temperature", "top_p", "min_p") if k in options}
            options["top_k"] = self._pick(1, 2, 8)
        seed = self._pick(7, self._rows(-(2**63), 2**63 - 1))
        return dict(logits=logits.astype(self._dtype), vocab_size=vocab, seed=seed, **options)

    def sample_with_logprobs(self):
        return self.sample() | dict(
            num_logprobs=self._pick(0, 1, 5, 70), processed=self._pick(False, True)
        )

    def token_logprobs(self):
        call = {
            k: v for k, v in self.sample().items() if k in ("logits", "temperature", "vocab_size")
        }
        ids = self._pick(self._rows(-1, call["vocab_size"]), self._lists(call["vocab_size"])[:, :5])
        return call | dict(ids=ids)

    def banned_next_ids(self):
        lists = self._pick((), (self._batch,))
        return dict(
            token_ids=self._ints(0, 3, self._batch, 12),
            lens=self._pick(12, self._rows(0, 13)),
            no_repeat_ngram_size=self._pick(0, 1, 3, self._rows(0, 4)),
            bad_sequences=self._pick(None, self._ints(-1, 3, *lists, 6, 3)),
        )

    def verify_drafts(self):
        call, lengths = self.sample(), self._rows(0, 4, np.int32)
        logits = call["logits"].repeat(lengths, axis=0)
        drafts = call["logits"].astype(np.float32).argmax(axis=1)[:, None].repeat(2, axis=1)
        if positions := self._pick(None, None, (len(logits),), (self._batch, 3)):
            allowed = self._rng.random((np.prod(positions), call["vocab_size"])) < 0.9
            call["bitmask"] = pack_mask(allowed).reshape(*positions, -(-call["vocab_size"] // 32))
        return call | dict(logits=logits, draft_ids=drafts, seq_lens_output=lengths)

    def _probs(self):
        weights = self._rng.exponential(size=(self._batch, self._vocab())) ** 3
        return weights.round(self._pick(0, 6)).astype(np.float32)

    def rejection_top_p_sampling(self):
        top_k = self._pick(None, self._rows(-1, 40))
        return dict(probs=self._probs(), top_p=self._reals(0, 1.2), top_k=top_k, seed=3)

    def top_k_renorm_probs(self):
        return dict(probs=self._probs(), top_k=self._rows(-1, self._pick(9, 2000)))

    def min_p_sampling(self):
        return dict(probs=self._probs(), min_p=self._reals(0, 1))

    def _sequences(self):
        """The number of tokens, and their layout in 6 slots of 20 tokens."""
        lengths = self._rows(0, self._pick(2, 12))
        return lengths.sum() + self._pick(0, 0, 2), dict(
            cu_seqlens=i32([0, *np.cumsum(lengths)]),
            slots=self._rng.permutation(7)[: self._batch] - 1,
            past_lens=self._rows(0, self._pick(2, 9)),
        )

    def causal_conv1d(self):
        (tokens, sequences), channels, taps = (
            self._sequences(),
            self._width(),
            self._pick(1, 2, 4, 7),
        )
        return sequences | dict(
            x=self._floats(tokens, channels),
            weight=self._floats(channels, taps),
            bias=self._pick(None, self._floats(channels)),
            state=self._floats(6, channels, taps - 1),
            silu=self._pick(False, True),
        )

    def selective_scan(self):
        (tokens, sequences), groups = self._sequences(), self._pick(1, 2)
        heads, size, width = groups * self._pick(1, 3), self._pick(1, 4, 9), self._width()
        return sequences | dict(
            x=self._floats(tokens, heads, size),
            dt=self._floats(tokens, heads),
            A=-np.abs(self._floats(heads)),
            B=self._floats(tokens, groups, width),
            C=self._floats(tokens, groups, width),
            D=self._floats(heads),
            dt_bias=self._floats(heads),
            state=self._floats(6, heads, size, width, dtype=np.float32),
            chunk_size=self._pick(None, 1, 2, 3),
        )

    def gated_delta_rule(self):
        (tokens, sequences), key_heads = self._sequences(), self._pick(1, 2)
        heads, key_size = key_heads * self._pick(1, 3), self._width()
        value_size = self._pick(1, 9, 32)
        return sequences | dict(
            q=self._floats(tokens, key_heads, key_size),
            k=self._floats(tokens, key_heads, key_size),
            v=self._floats(tokens, heads, value_size),
            dt=self._floats(tokens, heads),
            beta=self._floats(tokens, heads),
            A=-np.abs(self._floats(heads)),
            dt_bias=self._floats(heads),
            state=self._floats(6, heads, key_size, value_size, dtype=np.float32),
        )

    def gated_rms_norm(self):
        size = self._width()
        shape = self._batch, size * self._pick(1, 3)
        gate, weight = self._pick(None, self._floats(*shape)), self._floats(shape[1])
        return dict(
            x=self._floats(*shape), gate=gate, weight=weight, group_size=self._pick(None, size)
        )

    def cached_attention(self):
        (tokens, sequences), heads = self._sequences(), self._pick(1, 2)
        size = self._pick(self._width(), self._pick(64, 96, 128, 256))
        return sequences | dict(
            q=self._floats(tokens, heads * self._pick(1, 3), size),
            k=self._floats(tokens, heads, size),
            v=self._floats(tokens, heads, size),
            key_cache=self._floats(6, heads, 20, size),
            value_cache=self._floats(6, heads, 20, size),
        )

    def paged_attention(self):
        call, block_size = self.cached_attention(), self._pick(1, 4, 32)
        width = -(-20 // block_size)
        shape = 6 * width, call["k"].shape[1], block_size, call["k"].shape[2]
        return call | dict(
            key_cache=self._floats(*shape),
            value_cache=self._floats(*shape),
            block_tables=i32(self._rng.permutation(6 * width).reshape(6, width)),
        )

    def windowed_attention(self):
        call = self._pick(self.cached_attention, self.paged_attention)()
        return call | dict(window=self._pick(1, 3, 9, 50), softcap=self._pick(None, 1.5))

    def linear(self):
        """Whole numbers, so that every sum is exact."""
        depth, width = self._pick(self._width(), 64, 296, 300), self._width()
        rows = self._ints(-8, 9, width, depth).astype(self._dtype)
        weight, transposed = self._pick((rows, True), (rows, True), (rows.T.copy(), False))
        x = self._ints(-8, 9, self._pick(self._batch, 14, 20, 70), depth).astype(np.float32)
        x = self._pick(x, x.astype(self._dtype), x.astype(self._dtype))
        return dict(x=x, weight=weight, transposed=transposed)

    def panel_linear(self):
        x, weight, transposed = self.linear().values()
        rows = weight if transposed else weight.T
        return dict(x=x, weight=panels_of(rows), out_features=len(rows))

    def quantize_weight(self):
        return dict(
            weight=self._floats(self._width(), self._width()),
            bits=self._pick(4, 8),
            group_size=self._pick(32, 64),
            transposed=self._pick(False, True),
        )

    def _quantized(self, **parts):
        sizes = self._width(), self._width(), self._pick(4, 8), self._pick(32, 64)
        parts |= dict(dtype=self._dtype, zeros=self._pick(False, True))
        return random_weight(self._rng, *sizes, **parts)._asdict()

    def quantized_linear(self):
        weight = self._quantized(order=self._pick(False, False, True))
        rows = self._pick(self._batch, 20, 70)
        return dict(x=self._floats(rows, weight["in_features"], dtype=self._pick(*FLOATS))) | weight

    def quantized_rows(self):
        ids, like = self._rows(-2, 40), np.zeros(1, self._pick(*FLOATS))
        return dict(ids=ids, **self._quantized(), vocab_start=self._pick(0, 3), like=like)

    def moe_route(self):
        count = self._width()
        return dict(
            scores=self._floats(self._batch, count),
            top_k=min(self._pick(1, 2, 8, 40), count),
            bias=self._bias(count),
            sigmoid=self._pick(False, True),
            renormalize=self._pick(False, True),
        )

    def moe_experts(self):
        count, size, width, top_k = self._pick(1, 4), self._width(), self._pick(1, 8, 17), 3
        x = self._floats(self._batch, size, dtype=self._pick(None, np.float32))
        return dict(
            x=x,
            experts=self._ints(-1, count, self._batch, top_k, dtype=self._pick(np.int32, np.int64)),
            weights=self._floats(self._batch, top_k, dtype=np.float32),
            gate_up=(self._floats(count, 2 * width, size) / size).astype(self._dtype),
            down=self._floats(count, size, width),
            activation=self._pick(*ACTIVATIONS),
            addend=self._pick(None, self._floats(*x.shape, dtype=x.dtype)),
        )

    def panel_rows(self):
        rows = self._width()
        return dict(
            ids=self._rows(-2, rows + 5),
            panels=panels_of(self._floats(rows, self._width())),
            rows=rows,
            vocab_start=self._pick(0, 0, 3),
        )

    def rotary_angles(self):
        frequencies = self._rng.random(self._width(), np.float32)
        return dict(positions=self._rows(-2, 5000), frequencies=frequencies)

    def _bias(self, width):
        return self._pick(None, self._floats(width))

    def rescale(self):
        width = self._width()
        return dict(
            x=self._floats(self._batch, width),
            bias=self._bias(width),
            scale=self._pick(1.0, 0.3),
            softcap=self._pick(0.0, 2.0),
            widen=self._pick(False, True),
            addend=self._pick(None, self._floats(self._batch, width)),
        )

    def gate(self):
        rows, width = self._batch, self._width()
        by = self._floats(self._pick(1, rows), self._pick(1, width))
        return dict(x=self._floats(rows, width), by=by, function=self._pick(*GATES))

    def norm_heads(self):
        size = self._width()
        return dict(
            x=self._floats(self._batch, 4 * size),
            weight=self._floats(size),
            first_head=self._pick(0, 1),
            num_heads=self._pick(1, 3),
            eps=0.01,
            weight_offset=self._pick(0.0, 1.0),
        )

    def decay_rates(self):
        return dict(logs=self._floats(self._width()))

    def row_checksums(self):
        return dict(x=self._floats(self._batch, self._width()))

    def activate(self):
        width = 2 * self._width()
        return dict(
            x=self._floats(self._batch, width),
            bias=self._bias(width),
            activation=self._pick(*ACTIVATIONS),
            gated=self._pick(False, True),
        )

    def add_norm(self):
        width = self._width()
        update = self._pick(None, self._floats(self._batch, width))
        return dict(
            residual=self._floats(self._batch, width, dtype=self._pick(None, np.float32)),
            update=update,
            update_bias=None if update is None else self._bias(width),
            weight=self._floats(width),
            bias=self._bias(width),
            eps=0.01,
            subtract_mean=self._pick(False, True),
        )

    def add_offset_norm(self):
        return self.add_norm() | dict(weight_offset=1.0)

    def split_paired_heads(self):
        return self.split_heads() | dict(pairs_neighbours=True)

    def split_heads(self):
        size, heads, kv_heads = self._width(), self._pick(1, 3), self._pick(1, 2)
        width = (heads + 2 * kv_heads) * size
        rotation = self._floats(2, self._batch, size // 2, dtype=np.float32)
        cos, sin = rotation if size % 2 == 0 and self._pick(False, True, True) else (None, None)
        return dict(
            qkv=self._floats(self._batch, width),
            bias=self._bias(width),
            cos=cos,
            sin=sin,
            num_heads=heads,
            num_kv_heads=kv_heads,
        )
