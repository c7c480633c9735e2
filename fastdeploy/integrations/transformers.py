"""Our sampler inside transformers' `generate`."""

from __future__ import annotations

from typing import Any

import torch
from transformers import LogitsProcessor

from ..ops.gpu.sampling import all_options, sample

__all__ = ["Sampler"]

_KEPT_HERE = ("position", "prompt_ids", "output_ids", "token_ids", "prompt_lens", "output_lens")


class Sampler(LogitsProcessor):
    """Draws each row's token with `sample`, and leaves it as the only one with a finite score.

    Pass it last, in `model.generate(do_sample=False, logits_processor=[...])`. A row's text depends
    only on its prompt and its seed, and is the text that `fastdeploy.LLM` writes for them.

    transformers shows a processor no attention mask. So for a left-padded batch give one of the
    first two arguments, or the padding counts as a part of the prompt.

    Args:
        pad_token_id: A run of this id at the start of a row is padding.
        attention_mask: The prompts' mask. The sampler then serves only prompts of that shape.
        **options: Any of `sample`'s but the position and the history. None means the default, and
            a list has an entry for each row. A number as `seed` is the seed of every row.
    """

    def __init__(
        self,
        *,
        pad_token_id: int | None = None,
        attention_mask: torch.Tensor | None = None,
        **options: Any,
    ) -> None:
        all_options("Sampler", options)
        if kept := [name for name in _KEPT_HERE if name in options]:
            raise TypeError(f"Sampler works out {', '.join(kept)} by itself")
        self._options = {name: value for name, value in options.items() if value is not None}
        self._pad_token_id, self._attention_mask = pad_token_id, attention_mask
        self.reset()

    def reset(self) -> None:
        """Takes the next ids as a new prompt.

        That is noticed without this call, unless the prompt is the last call's whole result.
        """
        self._seen: torch.Tensor | None = None

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if not self._continues(input_ids):
            self._start(input_ids, scores.device)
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
