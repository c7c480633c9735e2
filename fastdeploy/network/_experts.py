"""The feed-forward branch of a mixture of experts."""

from __future__ import annotations

from .._binding import Tensor
from ..devices import Ranks
from ..ops.gpu import moe_experts, moe_route
from ..ops.gpu.for_layers import activate, gate, rescale
from ._branch import Branch, table
from ._config import TransformerConfig
from ._matrices import Projection, Stack
from ._mlp import mlp_width
from ._part import Sections, Weight
from ._step import Step


class MixtureOfExperts(Branch):
    """Gated MLPs without biases. Each rank has a part of every expert's width."""

    key, works_row_by_row = "moe", True
    e_score_correction_bias: Tensor | None

    def __init__(self, config: TransformerConfig, layer_number: int) -> None:
        super().__init__(config, layer_number)
        assert config.num_moe_experts
        count, size, dtype = config.num_moe_experts, config.hidden_size, config.params_dtype
        self.top_k, self.renormalize = config.moe_router_topk, config.moe_renormalize
        self.activation, self.width = config.activation_func, expert_width(config)
        self.fp32_router = config.moe_router_in_fp32
        self.router = table(config, count, Ranks(), in_float32=self.fp32_router)
        bias = Weight((count,), "float32") if config.moe_router_enable_expert_bias else None
        self.add_weight("e_score_correction_bias", bias)

        width, first, last = self.width, self.first_start(), self.last_start()
        halves = self.shares_of(Sections([width] * 2))
        self.gate_up = Stack((count, 2 * width, size), dtype, first, halves, 1)
        self.down = Stack((count, size, width), dtype, last, halves[:1], 2)
        self.shared_up = self.shared_down = self.shared_gate = None
        if shared := config.moe_shared_expert_intermediate_size:
            sections = Sections([shared] * 2)
            self.shared_up = self.first_projection(sections, self.shares_of(sections), False)
            self.shared_down = self.last_projection(shared, False)
            self.shared_gate = table(config, 1, Ranks()) if config.moe_shared_expert_gate else None

    @staticmethod
    def can_split(config: TransformerConfig, size: int) -> bool:
        return size <= min(expert_width(config), config.moe_shared_expert_intermediate_size or size)

    def forward(self, x: Tensor, step: Step) -> Projection:
        widens = self.fp32_router and step.device.is_gpu  # on the CPU all is float32
        scores = self.router.multiply(rescale(x, None, widen=True) if widens else x)
        bias, shared = self.e_score_correction_bias, None
        choices = moe_route(scores, self.top_k, bias=bias, renormalize=self.renormalize)
        if self.shared_up is not None and self.shared_down is not None:
            hidden = activate(self.shared_up.multiply(x), None, self.activation, gated=True)
            if self.shared_gate is not None:
                hidden = gate(hidden, self.shared_gate.multiply(x), "sigmoid")
            shared = self.shared_down.multiply(hidden)
        weights = self.gate_up.stored(), self.down.stored()
        mixed = moe_experts(x, *choices, *weights, activation=self.activation, addend=shared)
        return self.ranks.sum(mixed), None


def expert_width(config: TransformerConfig) -> int:
    return config.moe_ffn_hidden_size or mlp_width(config)
