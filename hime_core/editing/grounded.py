"""`grounded`, this project's extension: directions from where the model puts probability on absent objects.

One natural-gradient step on `log H - PRESENT log T + VAGUE log V`, cut to low rank. See docs/method.md.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch

from hime_core import ranks
from hime_core.data.datasets import Sample
from hime_core.defaults import RANK
from hime_core.editing.object_mass import Mass, ObjectTokens
from hime_core.editing.subspaces import Subspace
from hime_core.errors import HimeError
from hime_core.models.forcing import caption_tokens, prefill
from hime_core.models.inputs import Query
from hime_core.models.vlm import VLM
from hime_core.objects.vocabulary import Vocabulary
from hime_core.progress import Bar

PRESENT = 0.7
VAGUE = 0.15
DAMPING = 1.0  # of the mean eigenvalue
FISHER_CAPTIONS_PER_DIMENSION = 0.375  # F settles long before the gradients do, and costs a backward pass


class Statistics:
    """Five (width, width) matrices a layer, however many photos go in."""

    def __init__(self, vlm: VLM, vocabulary: Vocabulary) -> None:
        self._vlm, self._tokens = vlm, ObjectTokens(vlm, vocabulary)
        shape = (vlm.identity.depth, vlm.identity.width, vlm.identity.width)
        self.moments = torch.zeros(len(Mass._fields), *shape, device=vlm.device)  # M_H, M_T, M_V
        self.totals = torch.zeros(len(Mass._fields), device=vlm.device)  # H, T, V
        self.covariance, self.fisher = torch.zeros(2, *shape, device=vlm.device)
        self.positions = torch.zeros(2, device=vlm.device)  # in the covariance, and in the Fisher matrix

    def add(
        self, queries: Sequence[Query], captions: Sequence[str], samples: Sequence[Sample], seeds: Sequence[int]
    ) -> None:
        """The first captions, one for each of `seeds`, also count towards the Fisher matrix."""
        vlm = self._vlm
        ids, mask = caption_tokens(vlm, captions)
        dtype = torch.bfloat16 if vlm.model.dtype == torch.bfloat16 else torch.float32  # fp16 would overflow
        outputs: list[torch.Tensor] = []

        def keep(module: Any, args: Any, output: torch.Tensor) -> None:
            outputs.append(output.requires_grad_())

        with vlm.editing(), torch.enable_grad():
            prefix = prefill(vlm, queries)
            with ExitStack() as hooks:
                for layer in vlm.layers:
                    hooks.enter_context(layer.mlp.down_proj.register_forward_hook(keep))
                log_probs = vlm.model.get_output_embeddings()(prefix.follow(ids, mask)).float().log_softmax(-1)
            probs = log_probs.exp()
            if not probs.isfinite().all():
                raise HimeError("The model gave probabilities that are not finite; load it in bf16 or fp32.")
            ys = [output.detach()[mask].to(dtype) for output in outputs]

            def gradients(objective: torch.Tensor) -> list[torch.Tensor]:
                return [g[mask].to(dtype) for g in torch.autograd.grad(objective, outputs, retain_graph=True)]

            for index, mass in enumerate(self._tokens.mass(probs, ids, mask, samples)):
                self.totals[index] += mass.detach()
                _accumulate(self.moments[index], gradients(mass), ys)
            _accumulate(self.covariance, ys, ys)
            self.positions += torch.stack([mask.sum(), mask[: len(seeds)].sum()])
            if seeds:
                cumulative = probs[: len(seeds)].detach().cumsum(-1)
                draws = torch.tensor(np.array([np.random.default_rng(seed).random(ids.shape[1]) for seed in seeds]))
                sampled = torch.searchsorted(cumulative, draws.to(cumulative)[..., None] * cumulative[..., -1:])
                fs = gradients(log_probs.gather(-1, sampled)[mask[: len(seeds)]].sum())
                _accumulate(self.fisher, fs, fs)

    def solve(self) -> Subspace:
        """Once only: it first adds the other processes' statistics to these."""
        for sums in (*self.moments.flatten(0, 1), *self.covariance, *self.fisher, self.totals, self.positions):
            ranks.add_up(sums)
        if not self.totals[0] > 0:
            raise HimeError("`grounded` found nothing to learn from: no object is known to be absent from any photo.")
        scales = 1 / self.totals.clamp(min=1e-12)
        layers = []
        for layer in Bar(ranks.mine(range(len(self.fisher))), desc="Solving layers"):
            m_h, m_t, m_v = (self.moments[:, layer] * scales[:, None, None]).cpu().double()
            whiten_in = _inverse_root(self.covariance[layer] / self.positions[0])
            whiten_out = _inverse_root(self.fisher[layer] / self.positions[1])
            u, values, vh = torch.linalg.svd(whiten_out @ (m_h - PRESENT * m_t + VAGUE * m_v) @ whiten_in)
            read = vh[:RANK] @ whiten_in
            write = (whiten_out @ u[:, :RANK] * values[:RANK]).T
            layers.append((read, values[:RANK], write))
        return Subspace(*(torch.stack(part).float() for part in zip(*ranks.joined(layers), strict=True)))


def _accumulate(sums: torch.Tensor, left: list[torch.Tensor], right: list[torch.Tensor]) -> None:
    for total, a, b in zip(sums, left, right, strict=True):
        total += a.T @ b


def _inverse_root(matrix: torch.Tensor) -> torch.Tensor:
    values, vectors = torch.linalg.eigh(matrix.cpu().double())
    return vectors * (values.clamp(min=0) + DAMPING * values.mean()).rsqrt() @ vectors.T
