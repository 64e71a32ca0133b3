"""A Gaussian process over configs. Trees cannot say how sure they are, and it can."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
from scipy.linalg import cho_solve, cholesky, solve_triangular
from scipy.spatial.distance import cdist
from threadpoolctl import ThreadpoolController

from tuner.core.op import Array

Coordinates = tuple[Array, Array]
"""For each config: where it lies along some lines, and which of some choices it makes."""

_NOISE = 0.01  # of the labels' variance
_STEPS, _STEP_SIZE, _LONGEST_STEP = 2, 0.25, 0.35

_limiting = threading.RLock()


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """More would gain nothing at this size, and would spin while a candidate is timed."""
    with _limiting, _thread_pools().limit(limits=1, user_api="blas"):
        yield


class Likeness:
    """How alike two configs' speeds should be. It learns which knobs matter as results arrive."""

    def __init__(self, weights: Array) -> None:
        self._usual = np.log(weights)
        self._learnt = self._usual.copy()

    def between(self, a: Coordinates, b: Coordinates) -> Array:
        lines, choices = np.split(np.exp(self._learnt), [a[0].shape[1]])
        distance = cdist(a[0] * lines, b[0] * lines, "cityblock")
        distance += cdist(a[1], b[1], "hamming", w=choices) * choices.sum()
        return np.asarray(np.exp(-distance))

    def learn(self, measured: Coordinates, labels: Array) -> None:
        """A few steps up the likelihood of the labels, held back towards the usual weights."""
        lines, choices = (side.T.astype(np.float32) for side in measured)
        apart = np.concatenate(
            [np.abs(lines[:, :, None] - lines[:, None]), choices[:, :, None] != choices[:, None]]
        ).reshape(len(self._usual), -1)
        identity = np.eye(len(labels))
        for _ in range(_STEPS):
            weights = np.exp(self._learnt)
            alike = np.exp(-weights.astype(np.float32) @ apart).reshape(identity.shape)
            inverse = cho_solve((cholesky(alike + _NOISE * identity), False), identity)
            fit = inverse @ labels
            surprise = ((np.outer(fit, fit) - inverse) * alike).astype(np.float32)
            slope = -weights * (apart @ surprise.ravel()) / 2 - (self._learnt - self._usual)
            self._learnt += np.clip(_STEP_SIZE * slope, -_LONGEST_STEP, _LONGEST_STEP)


class Posterior:
    """What the labels say of some candidates. `known` may end in configs with no label yet."""

    def __init__(
        self, likeness: Likeness, known: Coordinates, labels: Array, candidates: Coordinates
    ) -> None:
        self._likeness, self._candidates, count = likeness, candidates, len(labels)
        alike = likeness.between(known, known)
        factor = cholesky(alike + _NOISE * np.eye(len(alike)), lower=True)
        self._explained = solve_triangular(factor, likeness.between(known, candidates), lower=True)
        whitened = solve_triangular(factor[:count, :count], labels, lower=True)
        self.mean: Array = whitened @ self._explained[:count]
        self._variance = 1 - np.square(self._explained).sum(axis=0)

    @property
    def deviation(self) -> Array:
        return np.asarray(np.sqrt(np.maximum(self._variance, 1e-9)))

    def expect(self, candidate: int) -> None:
        """It will be measured, so there is less to learn from those that are like it."""
        lines, choices = (side[candidate : candidate + 1] for side in self._candidates)
        shared = self._likeness.between((lines, choices), self._candidates)[0]
        shared -= self._explained[:, candidate] @ self._explained
        shared /= np.sqrt(self.deviation[candidate] ** 2 + _NOISE)
        self._variance -= np.square(shared)
        self._explained = np.vstack([self._explained, shared])
