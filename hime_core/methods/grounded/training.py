"""One pass of Adam over the lessons, which also raises the weight of each guard while it is broken."""

import random
from collections.abc import Callable
from itertools import batched, chain
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from hime_core.common import distributed
from hime_core.common.errors import HimeError
from hime_core.common.files import staged
from hime_core.common.progress import Bar, portion
from hime_core.editing.edit import Edit, HeadGains
from hime_core.engine.vlm import VLM
from hime_core.methods.grounded import objective
from hime_core.methods.grounded.lessons import Lessons, read_log_probs
from hime_core.methods.grounded.objective import GUARDS, Objective
from hime_core.methods.grounded.requirements import first_layer, gain_shape

PHOTOS_A_STEP = 2
# A gain's logarithm is the sum of a term for its whole head and a term of its own, which learn at these rates.
LEARNING_RATES = {"heads": 0.016, "channels": 0.008}
BETAS, EPSILON = (0.8, 0.99), 1e-6
GUARD_RATE, GUARD_RANGE = 0.06, (0.1, 5.0)  # the range is in multiples of a guard's first weight
CONSTANTS = objective.CONSTANTS | {
    "photos_a_step": PHOTOS_A_STEP,
    "adam": [LEARNING_RATES, *BETAS, EPSILON],
    "guard_weights": [GUARD_RATE, *GUARD_RANGE],
}
_STEPS_A_SAVE = 8

type EditOf = Callable[[HeadGains], Edit]


def train(vlm: VLM, lessons: Lessons, goal: Objective, edit_of: EditOf, seed: int, checkpoint: Path) -> "Learner":
    """Each lesson is read once, so the guards are always measured on captions that the gains have not seen."""
    photos = random.Random(seed).sample(lessons.by_photo, len(lessons.by_photo))
    steps, learner = list(batched(photos, PHOTOS_A_STEP)), Learner(gain_shape(vlm), first_layer(vlm))
    if saved := distributed.on_main(lambda: load_file(checkpoint) if checkpoint.exists() else {}):
        learner.restore(saved)
    with Bar(total=len(steps), initial=learner.steps, desc="Fitting the gains", smoothing=0) as bar:
        for step in steps[learner.steps :]:
            taught = [list(zip(requests, lessons.read(requests), strict=True)) for requests in step]
            broken = torch.zeros(len(GUARDS))
            with portion(1 / len(steps)), torch.enable_grad():
                for request, lesson in chain.from_iterable(distributed.shard(taught)):
                    log_probs = read_log_probs(vlm, request.asked, lesson.judged.tokens, edit_of(learner.gains()))
                    loss, own = goal.terms(request, lesson, log_probs)
                    with vlm.editing():
                        (loss + learner.guard_weights @ own).backward()
                    broken += own.detach()
            learner.step(broken, pace=min(1, 2 * (1 - learner.steps / len(steps))))
            if distributed.is_main() and (learner.steps % _STEPS_A_SAVE == 0 or learner.steps == len(steps)):
                with staged(checkpoint) as draft:
                    save_file(learner.state(), draft)
            bar.update()
    return learner


class Learner:
    """The gains so far, with the optimiser's state and the guards' weights."""

    def __init__(self, shape: tuple[int, int, int, int], first: int) -> None:
        """`shape` is (layers, maps, heads, channels of a head). The layers before `first` stay as they are."""
        layers, maps, heads, channels = shape
        self._terms = {
            "heads": torch.zeros(layers - first, maps, heads, 1, requires_grad=True),
            "channels": torch.zeros(layers - first, maps, heads, channels, requires_grad=True),
        }
        self._adam = torch.optim.Adam([{"params": [term]} for term in self._terms.values()], betas=BETAS, eps=EPSILON)
        for term in self._terms.values():
            term.grad = torch.zeros_like(term)
        self._adam.step()  # with no gradient it changes nothing, and makes the state that `restore` fills
        self._first, self._first_weights = first, torch.tensor([guard.weight for guard in GUARDS])
        self.guard_weights, self._squares = self._first_weights.clone(), torch.zeros(len(GUARDS))
        for state in self._adam.state.values():
            state["step"].zero_()

    @property
    def steps(self) -> int:
        return int(self._adam.state[self._terms["heads"]]["step"])

    def gains(self) -> HeadGains:
        """A head's effect is the size of its changes, each weighed by the usual size of its gradient."""
        changes = self._in_all_layers(self._terms["heads"] + self._terms["channels"])
        return HeadGains(changes, (self.curvature() * changes.detach().square()).sum((1, 3)).sqrt())

    def curvature(self) -> torch.Tensor:
        """The mean square of each gain's gradient."""
        return self._in_all_layers(self._adam.state[self._terms["channels"]]["exp_avg_sq"])

    def _in_all_layers(self, own: torch.Tensor) -> torch.Tensor:
        return torch.cat([own.new_zeros(self._first, *own.shape[1:]), own])

    def step(self, broken: torch.Tensor, pace: float) -> None:
        """Sum the processes' gradients, and how far they found each guard broken. `pace` scales the learning rates."""
        for total in (broken, *(term.grad for term in self._terms.values())):
            assert total is not None
            distributed.all_reduce(total)
            if not total.isfinite().all():
                raise HimeError("The model gave gradients that are not finite; load it in bf16 or fp32.")
        for group, name in zip(self._adam.param_groups, self._terms, strict=True):
            group["lr"] = pace * LEARNING_RATES[name]
        self._adam.step()
        self._adam.zero_grad(set_to_none=False)
        self._squares += broken.square()
        self.guard_weights *= (GUARD_RATE * broken / (self._squares / self.steps).sqrt().clamp(min=1e-6)).exp()
        self.guard_weights.clamp_(*(limit * self._first_weights for limit in GUARD_RANGE))

    def state(self) -> dict[str, torch.Tensor]:
        state = {"guard_weights": self.guard_weights, "squares": self._squares}
        for name, term in self._terms.items():
            state |= {name: term.detach()} | {f"{name}:{part}": t for part, t in self._adam.state[term].items()}
        return state

    def restore(self, saved: dict[str, torch.Tensor]) -> None:
        for name, tensor in self.state().items():
            tensor.copy_(saved[name])
