"""A random valid call of each op in FastDeploy's current forms."""

import numpy as np

from tests.fuzz.calls import Calls
from tests.parity import i32


def _without(call, *names):
    return {name: value for name, value in call.items() if name not in names}


class AllCalls(Calls):
    def _buffer(self, vocab, width=16):
        ids = self._ints(-1, vocab, self._batch, width)
        return dict(token_ids_all=ids, prompt_lens=self._rows(0, 5))

    def _logit_rows(self):
        """A speculative step's lengths, each row of logits' sequence, and each one's first row."""
        this, encoder, decoder = self._step(width=4)
        counts = np.where(encoder > 0, 1, this)
        sequences = i32(np.repeat(np.arange(self._batch), counts))
        return this, encoder, decoder, sequences, i32([0, *np.cumsum(counts)])

    def speculate_pre_process(self):
        this, encoder, decoder = self._step()
        return dict(
            token_num=int(this.sum()) + self._pick(0, 0, 3),
            input_ids=self._ints(0, 99, self._batch, 6),
            seq_lens_this_time=this,
            draft_tokens=self._ints(0, 99, self._batch, 6),
            seq_lens_encoder=encoder,
            seq_lens_decoder=decoder,
        )

    def get_padding_offset_2026(self):
        call = _without(self.speculate_pre_process(), "seq_lens_decoder")
        return call | self._pick({}, dict(draft_tokens=None, seq_lens_encoder=None))

    def get_padding_offset_with_past(self):
        past = self._pick(None, self._rows(0, 9, np.int32), self._rows(0, 9, np.int32))
        return self.get_padding_offset_2026() | dict(seq_lens_decoder=past)

    def rebuild_padding_2026(self):
        this, encoder, decoder, sequences, firsts = self._logit_rows()
        width = self._width()
        sequences, firsts = self._pick((None, None), (i32([*sequences, -1]), firsts))
        return dict(
            tmp_out=self._floats(this.sum(), width),
            cu_seqlens_q=i32([0, *np.cumsum(this)]),
            seq_len_this_time=this,
            seq_lens_decoder=decoder,
            seq_lens_encoder=encoder,
            batch_id_per_token_output=sequences,
            cu_seqlens_q_output=firsts,
            first_token_out=self._pick(None, self._floats(self._batch, width)),
            enable_logprob=self._pick(False, True),
        )

    def set_value_by_flags_and_idx_2026(self):
        return _without(self.set_value_by_flags_and_idx(), "pre_ids_all") | self._buffer(9)

    def get_token_penalty_multi_scores_2026(self):
        call = _without(
            self.get_token_penalty_multi_scores(), "pre_ids", "prompt_ids", "prompt_len"
        )
        return call | self._buffer(call["logits"].shape[1]) | dict(bad_tokens_lens=self._rows(0, 7))

    def speculate_get_token_penalty_multi_scores(self):
        call = self.get_token_penalty_multi_scores_2026()
        this, _, _, sequences, firsts = self._logit_rows()
        return call | dict(
            logits=self._floats(len(sequences) + 1, call["logits"].shape[1]),
            seq_lens_this_time=this,
            batch_id_per_token_output=i32([*sequences, -1, -1]),
            cu_seqlens_q_output=firsts,
            max_seq_len=0,
        )

    def set_stop_value_multi_ends_2026(self):
        call = _without(self.set_stop_value_multi_ends(), "pre_ids")
        return call | self._buffer(2) | dict(min_tokens=self._rows(0, 4))

    def set_stop_value_multi_ends_with_min_tokens(self):
        return self.set_stop_value_multi_ends() | dict(min_tokens=self._rows(0, 4))

    def update_inputs_2026(self):
        return _without(self.update_inputs(), "stop_nums")

    def update_inputs_v1(self):
        return self.update_inputs_2026() | dict(
            step_seq_lens_decoder=self._rows(0, 9, np.int32),
            prompt_lens=self._rows(0, 6),
            topk_ids=self._rows(0, 9),
            block_tables=self._ints(-1, 2, self._batch, 3, dtype=np.int32),
            block_size=self._pick(2, 4),
            prefill_one_step_stop=self._pick(False, False, True),
        )

    def ngram_match_2026(self):
        call = _without(self.ngram_match(), "input_ids", "input_ids_len", "pre_ids")
        return call | self._buffer(2) | dict(token_ids_all=self._ints(0, 3, self._batch, 16))

    def ngram_match_with_padding(self):
        padding = dict(max_draft_tokens=self._pick(2, 4), pad_to_max=self._pick(False, True, True))
        return self.ngram_match_2026() | padding

    def top_p_sampling(self):
        probs = self._probs()
        probs /= probs.sum(axis=1, keepdims=True) * self._pick(1, 1, 3) + 1e-9
        seeds = self._pick(None, self._rows(-(2**63), 2**63 - 1))
        return dict(x=probs.astype(self._dtype), ps=self._reals(0, 1), topp_seed=seeds, seed=3)

    def build_sampling_params(self):
        this, _, _, sequences, firsts = self._logit_rows()
        return dict(
            top_p=self._reals(0, 1),
            top_k=self._rows(0, 9),
            infer_seed=self._rows(0, 9) + self._pick(0, 2**63 - 12),
            seq_lens_this_time=this,
            cu_seqlens_q_output=firsts,
            token_num_output=len(sequences) + self._pick(0, 2),
            increment=16,
        )

    def top_p_candidates(self):
        probs, top_p, *_ = self.top_p_sampling().values()
        return dict(
            probs=probs,
            top_p=top_p.astype(self._dtype),
            batch_id_per_token_output=self._ints(-1, self._batch, self._batch + 1, dtype=np.int32),
            candidates_len=self._pick(1, 5, 100),
            max_seq_len=0,
        )

    def _accepted(self, ids, counts):
        tokens = {ids: self._ints(0, 4, self._batch, 4), counts: self._rows(0, 5, np.int32)}
        return tokens | dict(stop_flags=self._flags(self._batch), step_idx=self._rows(0, 11))

    def verify_draft_tokens(self):
        this, encoder, _, sequences, firsts = self._logit_rows()
        rows = len(sequences)
        return self._accepted("step_output_ids", "step_output_len") | dict(
            step_input_ids=self._ints(0, 3, self._batch, 4),
            target_tokens=self._ints(0, 3, rows),
            candidate_ids=self._ints(0, 5, rows, 3),
            candidate_scores=self._rng.uniform(0, 0.4, (rows, 3)).astype(np.float32),
            candidate_lens=self._ints(0, 5, rows, dtype=np.int32),
            topp=self._reals(0, 1),
            seq_lens_encoder=encoder,
            seq_lens_this_time=this,
            end_tokens=self._ints(2, 7, 2),
            is_block_step=self._flags(self._batch) & self._flags(self._batch),
            cu_seqlens_q_output=firsts,
            reasoning_status=self._rows(0, 4, np.int32),
            max_dec_len=self._rows(5, 30),
            max_seq_len=0,
            verify_window=0,
            verify_strategy=self._pick(0, 1, 2),
            reject_all=self._pick(False, False, False, True),
            accept_all=self._pick(False, False, True),
            seed=self._pick(5, self._rows(0, 99)),
        )

    def speculate_set_stop_value_multi_seqs(self):
        stop = self.set_stop_value_multi_ends_2026()
        names = [
            "token_ids_all",
            "prompt_lens",
            "stop_seqs",
            "stop_seqs_len",
            "end_ids",
            "min_tokens",
        ]
        call = self._accepted("accept_tokens", "accept_num") | {name: stop[name] for name in names}
        return call | dict(seq_lens_this_time=stop["seq_lens"])

    def unified_update_model_status(self):
        call = self._accepted("step_output_ids", "step_output_len") | self._buffer(9, width=14)
        return (
            call
            | self.speculate_get_seq_lens_output()
            | dict(
                has_running_seqs=self._flags(1),
                step_input_ids=self._ints(0, 9, self._batch, 4),
                is_paused=self._flags(self._batch) & self._flags(self._batch),
                end_tokens=self._ints(3, 9, 2),
                max_dec_len=self._rows(5, 20),
            )
        )


OPS = [name for name in dir(AllCalls) if not name.startswith("_")]
