"""Our sampler inside transformers' `generate`."""

from __future__ import annotations

import copy
from typing import Any

import torch
import transformers
from transformers import LogitsProcessor, LogitsProcessorList, RepetitionPenaltyLogitsProcessor

from ..ops.gpu.sampling import all_options, sample
from ._transformers_hooks import Generation, edit_processors

__all__ = ["Sampler"]

_KEPT_HERE = ("position", "prompt_ids", "output_ids", "token_ids", "prompt_lens", "output_lens")
_FROM_CONFIG = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_TOP_K_OF_TRANSFORMERS = 50  # what it fills in where nobody has set one


class Sampler(LogitsProcessor):
    """Draws each row's token with `sample`, and leaves it as the only one with a finite score.

    Pass it in `model.generate(logits_processor=[...])`. A row's text depends only on its prompt and
    its seed, and is the text that `fastdeploy.LLM` writes for them. The first two arguments are for
    a loop of your own, since in `generate` the sampler reads that call's attention mask.

    Args:
        pad_token_id: A run of this id at the start of a row is padding.
        attention_mask: The prompts' mask. The sampler then serves only prompts of that shape.
        **options: Any of `sample`'s but the position and the history. None means the value in the
            generation config, or else the default. A list has an entry for each row. A number as
            `seed` is the seed of every row.
    """

    def __init__(
        self,
        *,
        pad_token_id: int | None = None,
        attention_mask: torch.Tensor | None = None,
        **options: Any,
    ) -> None:
        if not _IS_HOOKED:
            raise RuntimeError(
                f"Sampler cannot see the attention mask or the other processors in transformers "
                f"{transformers.__version__}, whose GenerationMixin._get_logits_processor has "
                "changed. Install transformers 5.27, or call `sample` in a loop of your own"
            )
        all_options("Sampler", options)
        if kept := [name for name in _KEPT_HERE if name in options]:
            raise TypeError(f"Sampler works out {', '.join(kept)} by itself")
        self._options = {name: value for name, value in options.items() if value is not None}
        self._pad_token_id, self._attention_mask = pad_token_id, attention_mask
        self._prompt_width: int | None = None  # known only to a copy that serves one `generate`
        self.reset()

    def reset(self) -> None:
        """In a loop of your own, takes the next ids as a new prompt.

        That is noticed without this call, unless the prompt is the last call's whole result.
        """
        self._seen: torch.Tensor | None = None

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        # In `generate` the ids may also step back, when a guessed token is rejected.
        if self._seen is None or (self._prompt_width is None and not self._continues(input_ids)):
            self._start(input_ids[:, : self._prompt_width], scores.device)
        self._seen = input_ids
        ids = sample(
            scores,
            position=self._first_position + input_ids.shape[1],
            prompt_ids=self._prompt_ids,
            output_ids=input_ids[:, self._prompt_ids.shape[1] :].to(scores.device),
            **self._placed,
        )
        if -1 in (drawn := ids.tolist()):
            raise RuntimeError(
                f"row {drawn.index(-1)}: no token can be drawn, since its scores hold a NaN, or "
                "its options are out of range or ban every token"
            )
        return torch.full_like(scores, -torch.inf).scatter_(1, ids[:, None], 0)

    def _for_one_call(self, generation: Generation) -> Sampler:
        config, model = generation.config, generation.model
        if (config.num_beams or 1) > 1:
            raise ValueError("Sampler draws one token a row, so it cannot search. Pass num_beams=1")
        if config.watermarking_config is not None:
            raise ValueError(
                "Sampler would draw before the watermark is added. Pass watermarking_config=None"
            )
        settings = {name: getattr(config, name, None) for name in _FROM_CONFIG}
        if settings["top_k"] == _TOP_K_OF_TRANSFORMERS:
            settings["top_k"] = model.generation_config.to_diff_dict().get("top_k")
        sampler = copy.copy(self)
        sampler._options = {k: v for k, v in settings.items() if v is not None} | self._options
        sampler._seen, sampler._prompt_width = None, generation.prompt_width
        name = "decoder_attention_mask" if model.config.is_encoder_decoder else "attention_mask"
        if name in generation.model_inputs:  # None stands for a mask of ones
            sampler._pad_token_id, sampler._attention_mask = None, generation.model_inputs[name]
        return sampler

    def _continues(self, input_ids: torch.Tensor) -> bool:
        seen = self._seen
        return (
            seen is not None and seen.device == input_ids.device and seen.equal(input_ids[:, :-1])
        )

    def _start(self, input_ids: torch.Tensor, device: torch.device) -> None:
        is_real = self._prompt_mask(input_ids).to(device)
        rows, width = is_real.shape
        self._prompt_ids = input_ids[:, :width].to(device).where(is_real, -1)
        # A draw takes the position of the row's last token, without the padding.
        self._first_position = is_real.sum(1) - width - 1
        options = dict(self._options)
        if "seed" in options:
            options["seed"] = torch.as_tensor(options["seed"]).flatten().expand(rows)
        self._placed = {
            name: torch.as_tensor(value, device=device) if hasattr(value, "__len__") else value
            for name, value in options.items()
        }

    def _prompt_mask(self, input_ids: torch.Tensor) -> torch.Tensor:
        mask = self._attention_mask
        if mask is not None and self._prompt_width is not None:
            # With a cache or with embeddings as input, it may cover tokens that have no ids here.
            return mask[:, mask.shape[1] - input_ids.shape[1] :] != 0
        if mask is not None:
            if mask.ndim != 2 or len(mask) != len(input_ids) or mask.shape[1] > input_ids.shape[1]:
                raise ValueError(
                    f"Sampler's attention_mask has shape {list(mask.shape)}, but the prompts have "
                    f"{list(input_ids.shape)}"
                )
            return mask != 0
        is_real = torch.ones_like(input_ids, dtype=torch.bool)
        if self._pad_token_id is not None:
            # The last id is real, also in a prompt that is nothing but this token.
            is_real[:, :-1] = (input_ids[:, :-1] != self._pad_token_id).cumsum(1) > 0
        return is_real


def _place_sampler(generation: Generation, processors: LogitsProcessorList) -> LogitsProcessorList:
    """Puts a copy of the sampler last, in place of the processors whose work it does."""
    own = generation.own_processors
    samplers = [each for each in own if isinstance(each, Sampler)]
    if not samplers:
        return processors
    if len(samplers) > 1:
        raise ValueError(f"logits_processor must hold one Sampler, got {len(samplers)}")
    (sampler,) = samplers
    # What follows the caller's own are transformers' temperature, top-k and their like.
    end = max(at for at, each in enumerate(processors) if each in own) + 1
    kept = [
        each
        for each in processors[:end]
        if each is not sampler
        and (each in own or not isinstance(each, RepetitionPenaltyLogitsProcessor))
    ]
    # An assistant model's own `generate` is handed the copy.
    is_copy = sampler._prompt_width is not None
    return LogitsProcessorList([*kept, sampler if is_copy else sampler._for_one_call(generation)])


_IS_HOOKED = edit_processors(_place_sampler)
