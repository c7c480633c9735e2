"""The base of every layer whose parameters may be one rank's part of a whole.

Importing this hooks Paddle. For layers and state dicts with no such part, the hooks do nothing.
"""

from __future__ import annotations

import functools
from typing import Any

import paddle

from .._binding import paddle_hooks
from . import collectives, state_dicts, training
from .shares import RECORD, Holding, Share


class SplitLayer(paddle.nn.Layer):
    def hold(self, name: str, share: Share, ranks: int, group: collectives.Group = None) -> None:
        """Declares that the parameter `name` is this rank's `share`, among so many `ranks`."""
        parameter = getattr(self, name)
        require_hooks(ranks, not parameter.stop_gradient)
        # As a buffer, the record gets into the state dict of any layer around this one.
        self.register_buffer(name + RECORD, paddle.to_tensor(share.record(), place=parameter.place))
        holding = Holding(share, ranks, None if group is None or ranks == 1 else group.id)
        self._holdings: dict[str, Holding] = getattr(self, "_holdings", {}) | {name: holding}
        self._mark(name)

    def _mark(self, name: str) -> None:
        holding, parameter = self._holdings[name], getattr(self, name)
        record = getattr(self, name + RECORD)
        parameter._holding = holding
        # Without this, DataParallel gives every rank the first one's values.
        parameter.no_sync = holding.ranks > 1
        if hasattr(record, "__dict__"):  # in Paddle 2 it has none
            record.set_value = functools.partial(_keep_record, name, holding.share)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if isinstance(value, paddle.Tensor) and name in vars(self).get("_holdings", ()):
            self._mark(name)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy of a parameter lacks the attributes that Paddle does not know."""
        super().__setstate__(state)
        for name in state.get("_holdings", ()):
            if getattr(self, name, None) is not None:
                self._mark(name)


def _keep_record(name: str, share: Share, record: Any) -> None:
    """Catches a program that copies another rank's state dict in, one entry at a time."""
    if (saved := Share.from_record(name + RECORD, record)) != share:
        raise ValueError(
            f"the state dict's {name} is {saved}, but this layer holds {share}. "
            "Load this rank's own state dict, with set_state_dict"
        )


_IS_HOOKED = {
    "Layer.set_state_dict": paddle_hooks.hook_set_state_dict(state_dicts.set_fitted),
    "Optimizer.state_dict": paddle_hooks.hook_optimizer_state(
        training.save_state, training.load_state
    ),
    "to_static": bool(paddle_hooks.traced_program_kinds()),
    "DataParallel's broadcast": paddle_hooks.hook_synced_buffers(SplitLayer, RECORD),
    "DataParallel": paddle_hooks.hook_data_parallel(training.making_data_parallel),
    "grad_clip": paddle_hooks.hook_gradient_clips(training.clip_pairs),
    "clip_grad_norm_": paddle_hooks.hook_clip_grad_norm(training.clip_in_place),
    "GradScaler": paddle_hooks.hook_unscaling(training.share_overflow),
    "Lamb or LBFGS": paddle_hooks.hook_optimizers_with_norms(training.check_optimizer),
}


def require_hooks(ranks: int, trainable: bool) -> None:
    """Refuses a split that this Paddle could load or train wrongly, with no sign."""
    for name in _IS_HOOKED if trainable else ["Layer.set_state_dict", "DataParallel's broadcast"]:
        if ranks > 1 and not _IS_HOOKED[name]:
            raise RuntimeError(
                f"cannot split a weight over ranks, since {name} has changed in Paddle "
                f"{paddle.__version__} and would take one rank's part for the whole. "
                "Use Paddle 3.3, or a later release of fastdeploy-ops"
            )
