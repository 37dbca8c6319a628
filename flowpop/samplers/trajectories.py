"""The trajectories of the no-U-turn sampler, for all chains at once and without leaving the device.

It is the multinomial form of Betancourt, arXiv:1701.02434: a Hamiltonian trajectory doubles in
length until it turns back, and one of its points is chosen by its weight, exp(−energy). The points
are the leaves of a binary tree, and each doubling adds a subtree as large as all that came before.

A tree grows by one leaf at a time, as in Phan et al., arXiv:1912.11554. Each chain counts its own
leaves, and masks decide what a leaf means for it. So no chain waits for another's tree to end.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flowpop.samplers.leapfrog import Force, Phase, leapfrog

# An error in the energy of this many nats shows that the integration has diverged, as in Stan.
_DIVERGENT_NATS = 1000.0


class Tree(NamedTuple):
    """The trajectory that each chain is building. Tensors are (chains,) unless they say so."""

    step: Tensor  # Negative while the tree grows back in time.
    tip: Phase  # The end that grows.
    tail: Phase  # The other end.
    chosen: Phase  # The choice among the leaves from before this doubling.
    log_weight: Tensor  # Of those leaves together, if the first leaf weighs 1.
    subtree_chosen: Phase  # The choice among the leaves that this doubling has added.
    subtree_log_weight: Tensor
    first_energy: Tensor
    leaves: Tensor  # How many there are.
    accepted: Tensor  # The sum of the Metropolis probabilities of all leaves but the first.
    # For each size 1, 2, 4, …, the momenta so far of the latest subtree of that size, added up.
    momentum_sums: Tensor  # (chains, sizes, dimension)


class Outcome(NamedTuple):
    """What a new leaf did to each tree, (chains,)."""

    ended: Tensor  # If so, the tree's `chosen` is the chain's next point.
    diverged: Tensor  # A density of zero also ends a tree, but is no divergence.
    acceptance: Tensor  # The leaves' mean Metropolis probability, by which the step is tuned.


def plant(at: Phase, step: Tensor, max_depth: int, generator: torch.Generator) -> Tree:
    """Trees of one leaf: the points `at`, with fresh momenta."""
    # Single precision is five times faster to draw on a CPU.
    momentum = torch.empty_like(at.position, dtype=torch.float32).normal_(generator=generator)
    at, zero = at._replace(momentum=momentum.to(step.dtype)), torch.zeros_like(step)
    sums = at.momentum[:, None].expand(-1, max_depth + 1, -1)
    return Tree(step, at, at, at, zero, at, zero - torch.inf, at.energy, zero + 1, zero, sums)


def grow(tree: Tree, force: Force, generator: torch.Generator) -> tuple[Tree, Outcome]:
    """Add one leaf to each tree."""
    leaf, leaves = leapfrog(tree.tip, tree.step[:, None], force), tree.leaves + 1
    log_weight = tree.first_energy - leaf.energy
    is_sound, is_inside = log_weight > -_DIVERGENT_NATS, leaf.log_density > -torch.inf
    accepted = tree.accepted + log_weight.clamp(max=0).exp().nan_to_num(0)

    # The leaf starts a subtree of some sizes, goes on with the others, and completes some.
    sizes = 2 ** torch.arange(tree.momentum_sums.shape[1], device=leaves.device)
    goes_on, completes = tree.leaves[:, None] % sizes != 0, leaves[:, None] % sizes == 0
    sums = leaf.momentum[:, None].addcmul(tree.momentum_sums, goes_on[..., None].to(leaves))
    # A subtree has made a U-turn if its late half heads against its early half. The usual test, of
    # its two ends, misses the turn whenever a doubling carries it all the way round.
    late, early = sums[:, :-1], sums[:, 1:] - sums[:, :-1]
    turned = completes[:, 1:] & (torch.linalg.vecdot(early, late) <= 0)
    # New leaves that turn among themselves are dropped: no tree from them could reach the old ones.
    is_valid = is_sound & ~(turned & (sizes[1:] < leaves[:, None])).any(1)
    doubled = is_valid & (sizes == leaves[:, None]).any(1)
    ended = ~is_valid | turned.any(1) | completes[:, -1]

    dice = leaves.new_empty(3, len(leaves)).uniform_(generator=generator)
    subtree_log_weight = tree.subtree_log_weight.logaddexp(log_weight)
    takes_leaf = dice[0] < (log_weight - subtree_log_weight).exp()
    subtree_chosen = _select(takes_leaf, leaf, tree.subtree_chosen)
    # Favouring the new subtree moves a chain further, and leaves its distribution alone.
    takes_subtree = doubled & (dice[1] < (subtree_log_weight - tree.log_weight).exp())
    reverses = doubled & (dice[2] < 0.5)
    grown = tree._replace(
        step=torch.where(reverses, -tree.step, tree.step),
        tip=_select(reverses, tree.tail, leaf),
        tail=_select(reverses, leaf, tree.tail),
        chosen=_select(takes_subtree, subtree_chosen, tree.chosen),
        log_weight=tree.log_weight.logaddexp(subtree_log_weight).where(doubled, tree.log_weight),
        subtree_chosen=subtree_chosen,
        subtree_log_weight=subtree_log_weight.masked_fill(doubled, -torch.inf),
        leaves=leaves,
        accepted=accepted,
        momentum_sums=sums,
    )
    steps_inside = (tree.leaves - 1 + is_inside).clamp(min=1)
    return grown, Outcome(ended, is_inside & ~is_sound, accepted / steps_inside)


class Transitions(NamedTuple):
    """Where each transition led, and whether it diverged: (transition, chain)."""

    phase: Phase
    diverged: Tensor


@dataclass
class Trajectories:
    """Chains on their way through a block of transitions, of which there is one for each gain."""

    tree: Tree
    gains: Tensor  # How much ln(step) changes after each transition, for a unit of acceptance.
    acceptance: float  # What the steps are tuned to.
    generator: torch.Generator
    together: bool = False  # Whether all chains take the mean of the steps that they have tuned.

    def __post_init__(self) -> None:
        self._running = torch.arange(len(self.tree.step), device=self.gains.device)
        self._made = torch.zeros_like(self._running)
        self._log_steps = self.tree.step.abs().log()
        row = Transitions(self.tree.chosen, self._made.bool())
        # A chain that has finished runs on until it is dropped, and writes into a spare last row.
        self._record = _each(lambda part: part.new_empty(len(self.gains) + 1, *part.shape), row)

    @property
    def log_steps(self) -> Tensor:
        """The logarithm of each chain's next step."""
        return (
            self._log_steps.mean().expand_as(self._log_steps) if self.together else self._log_steps
        )

    def advance(self, force: Force) -> None:
        """One leapfrog step for every chain. Nothing is read back from the device."""
        tree, outcome = grow(self.tree, force, self.generator)
        gain = self.gains[self._made.clamp(max=len(self.gains) - 1)]
        change = gain * (outcome.acceptance - self.acceptance)
        is_tuned = outcome.ended & (self._made < len(self.gains))
        self._log_steps = self._log_steps.index_add(0, self._running, change * is_tuned)
        step = self.log_steps[self._running].exp()
        # A transition's row is overwritten at every leaf, until its tree has ended.
        place, row = (self._made, self._running), Transitions(tree.chosen, outcome.diverged)
        _each(lambda whole, part: whole.index_put_(place, part), self._record, row)
        self._made = (self._made + outcome.ended).clamp(max=len(self.gains))
        fresh = plant(tree.chosen, step, tree.momentum_sums.shape[1] - 1, self.generator)
        self.tree = _select(outcome.ended, fresh, tree)

    def drop_finished(self) -> int:
        """Stop the chains that have made all their transitions, and count the others."""
        kept = (self._made < len(self.gains)).nonzero()[:, 0]
        self.tree = _each(lambda part: part[kept], self.tree)
        self._running, self._made = self._running[kept], self._made[kept]
        return len(kept)

    def transitions(self) -> Transitions:
        """All that the chains did, once every one has finished."""
        return _each(lambda part: part[:-1], self._record)


def _select(mask: Tensor, these: Any, others: Any) -> Any:
    """`these` for the chains in `mask`, and `others` for the rest."""
    masks = {1: mask, 2: mask[:, None], 3: mask[:, None, None]}
    return _each(lambda a, b: a if a is b else a.where(masks[a.ndim], b), these, others)


def _each(function: Callable[..., Tensor], *tuples: Any) -> Any:
    """Apply `function` to the matching tensors of some named `tuples`, which may hold others."""
    if isinstance(tuples[0], Tensor):
        return function(*tuples)
    return type(tuples[0])(*[_each(function, *parts) for parts in zip(*tuples, strict=True)])
