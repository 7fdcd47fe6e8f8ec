"""One natural-gradient step on `log H - recall_weight log T + VAGUE_WEIGHT log V`, cut to low rank."""

from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np
import torch

from hime_core.analysis.object_mass import Mass, ObjectTokens
from hime_core.analysis.svd import precise, top_singular
from hime_core.common import distributed
from hime_core.common.errors import HimeError
from hime_core.common.progress import Bar
from hime_core.data.datasets import Sample
from hime_core.editing.edit import Edit, Subspace
from hime_core.engine.forcing import finish_logits, teacher_force
from hime_core.engine.inputs import Query
from hime_core.engine.vlm import VLM
from hime_core.models.hardware import free_bytes
from hime_core.objects.vocabulary import Vocabulary

VAGUE_WEIGHT = 0.08
DAMPING = 0.3  # of the mean eigenvalue
_SHARE_OF_FREE_MEMORY = 0.7  # for the statistics; the rest is for a batch's activations


def statistics_device(vlm: VLM) -> torch.device:
    """The model's device if the statistics leave room to work there, or else main memory. Raises if neither will do."""
    one = vlm.identity.depth * vlm.identity.width**2 * 4  # bytes of one matrix a layer
    cpu = torch.device("cpu")
    if vlm.device.type == "cuda" and 5 * one < _SHARE_OF_FREE_MEMORY * free_bytes(vlm.device):
        device, needed = vlm.device, one
    else:
        device, needed = cpu, 6 * one
    if needed > _SHARE_OF_FREE_MEMORY * (free := free_bytes(cpu)):
        raise HimeError(
            f"Fitting `grounded` needs about {needed / _SHARE_OF_FREE_MEMORY / 1e9:.1f} GB of main memory beside the "
            f"model, and {free / 1e9:.1f} GB is free; use `hime fit --no-grounded` or `hime tune --method hime`."
        )
    return device


class Statistics:
    """Five (width, width) matrices a layer, however many photos go in."""

    def __init__(self, vlm: VLM, vocabulary: Vocabulary, captions: Sequence[str]) -> None:
        self._vlm, self._tokens = vlm, ObjectTokens(vlm, vocabulary, captions)
        shape = (vlm.identity.depth, vlm.identity.width, vlm.identity.width)
        device = statistics_device(vlm)
        self.moments = torch.zeros(len(Mass._fields), *shape, device=device)  # M_H, M_T, M_V
        self.totals = torch.zeros(len(Mass._fields), device=vlm.device)  # H, T, V
        self.covariance, self.fisher = torch.zeros(2, *shape, device=device)
        self.positions = torch.zeros(2, device=vlm.device)  # in the covariance, and in the Fisher matrix
        self._solved: dict[int, torch.Tensor] = {}  # by layer, the earlier rounds' gradient, in main memory
        self._rounds = 0

    def add(
        self,
        queries: Sequence[Query],
        captions: Sequence[str],
        samples: Sequence[Sample],
        weights: Sequence[float],
        seeds: Sequence[int],
        edit: Edit | None = None,
    ) -> None:
        """Read captions under `edit`. The first few, one for each of `seeds`, also count towards the vague words.

        The covariance and the Fisher matrix are the first round's, the latter from those few captions.
        """
        vlm, tokens, head = self._vlm, self._tokens, self._vlm.model.get_output_embeddings()
        dtype = torch.bfloat16 if vlm.model.dtype == torch.bfloat16 else torch.float32  # fp16 would overflow
        unedited: list[torch.Tensor] = []  # each layer's down_proj output (rows, tokens, width), before the edit
        outputs: list[torch.Tensor] = []  # and after it

        def keep_outputs(mask: torch.Tensor) -> ExitStack:
            hooks = ExitStack()
            for watch in (layer.mlp.down_proj.register_forward_hook for layer in vlm.layers):
                hooks.enter_context(watch(lambda module, args, y: unedited.append(y.detach()), prepend=True))
                hooks.enter_context(watch(lambda module, args, y: outputs.append(y.requires_grad_())))
            return hooks

        with vlm.editing([edit]), torch.enable_grad():
            ids, mask, hidden = teacher_force(vlm, queries, captions, keep_outputs)
            probs, slopes = _probabilities(vlm, hidden.detach())
            if not probs.isfinite().all():
                raise HimeError("The model gave probabilities that are not finite; load it in bf16 or fp32.")
            # A log-probability's gradient is its token's row less the expected row, so no pass needs the whole head.
            moved = hidden.float() - hidden.detach().float()
            drift = (moved * ((probs * slopes).to(head.weight.dtype) @ head.weight)).sum(-1)
            watched = probs[:, :, tokens.watched] * (
                1 + moved @ head.weight[tokens.watched].float().T * slopes[:, :, tokens.watched] - drift[..., None]
            )
            ys = [output[mask].to(dtype) for output in unedited]

            def gradients(objective: torch.Tensor) -> list[torch.Tensor]:
                return [g[mask].to(dtype) for g in torch.autograd.grad(objective, outputs, retain_graph=True)]

            masses = [counts @ probs.new_tensor(weights) for counts in tokens.objects(watched, ids, mask, samples)]
            if seeds:
                masses.append(tokens.vague(watched[: len(seeds)], mask[: len(seeds)]))
            for index, mass in enumerate(masses):
                self.totals[index] += mass.detach()
                _accumulate(self.moments[index], gradients(mass), ys)
            if self._rounds:
                return
            _accumulate(self.covariance, ys, ys)
            self.positions += torch.stack([mask.sum(), mask[: len(seeds)].sum()])
            if seeds:
                cumulative = probs[: len(seeds)].cumsum(-1)
                draws = torch.tensor(np.array([np.random.default_rng(seed).random(ids.shape[1]) for seed in seeds]))
                sampled = torch.searchsorted(cumulative, draws.to(cumulative)[..., None] * cumulative[..., -1:])
                rise = (moved[: len(seeds)] * head.weight[sampled[..., 0]]).sum(-1)
                log_probs = rise * slopes[: len(seeds)].gather(2, sampled)[..., 0] - drift[: len(seeds)]
                fs = gradients(log_probs[mask[: len(seeds)]].sum())
                _accumulate(self.fisher, fs, fs)

    def solve(self, recall_weight: float, weight: float) -> Subspace:
        """End a round, adding the other processes' statistics to these. Returns the directions of all rounds so far."""
        metric = [] if self._rounds else [*self.covariance, *self.fisher, self.positions]
        for sums in (*self.moments.flatten(0, 1), self.totals, *metric):
            distributed.all_reduce(sums)
        if not self._rounds and not self.totals[0] > 0:
            raise HimeError("`grounded` found nothing to learn from: no object is known to be absent from any photo.")
        scales, positions = (1 / self.totals.clamp(min=1e-12)).to(self.moments), self.positions.tolist()
        layers = []
        for layer in Bar(distributed.shard(range(len(self.fisher))), desc="Solving layers"):
            m_h, m_t, m_v = precise(self.moments[:, layer] * scales[:, None, None], self._vlm.device)
            whiten_in = _whitener(precise(self.covariance[layer] / positions[0], self._vlm.device))
            whiten_out = _whitener(precise(self.fisher[layer] / positions[1], self._vlm.device))
            gradient = weight * (m_h - recall_weight * m_t + VAGUE_WEIGHT * m_v)
            if self._rounds:
                gradient += self._solved[layer].to(gradient)
            self._solved[layer] = gradient.float().cpu()
            u, values, v = top_singular(whiten_out @ gradient @ whiten_in.T)
            layers.append([part.cpu() for part in (v @ whiten_in, values, values[:, None] * u @ whiten_out)])
        self.moments.zero_()
        self.totals.zero_()
        self._rounds += 1
        return Subspace(*(torch.stack(part).float() for part in zip(*distributed.gather(layers), strict=True)))


def _probabilities(vlm: VLM, hidden: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Next-token probabilities, and each logit's slope in the output layer's value: (rows, tokens, vocabulary)."""
    raw = vlm.model.get_output_embeddings()(hidden).float().requires_grad_()
    logits = finish_logits(vlm.model, raw)
    return logits.detach().softmax(-1), torch.autograd.grad(logits.sum(), raw)[0]


def _accumulate(sums: torch.Tensor, left: list[torch.Tensor], right: list[torch.Tensor]) -> None:
    for total, a, b in zip(sums, left, right, strict=True):
        total += (a.T @ b).to(total.device)


def _whitener(matrix: torch.Tensor) -> torch.Tensor:
    """`R`, such that `R^T R` is the damped matrix's inverse."""
    identity = torch.eye(len(matrix), dtype=matrix.dtype, device=matrix.device)
    root = torch.linalg.cholesky(matrix + DAMPING * matrix.diagonal().mean() * identity)
    return torch.linalg.solve_triangular(root, identity, upper=False)
