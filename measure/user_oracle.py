"""What a user's kernel must leave and return, learnt from its reference or its first config."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from tuner.core.dtypes import float_bytes
from tuner.core.errors import InputError
from tuner.core.op import Array
from tuner.measure.closeness import RightAnswer, precision_of, same_bits
from tuner.measure.oracle import WrongResultError
from tuner.measure.user_runs import Outcome, RaisedError, Run
from tuner.runtime.poison import POISONS, poison_bytes
from tuner.user_code.declaration import Check, selected
from tuner.user_code.samples import Samples

_FILLING = 0.75


class UserOracle:
    """`truth` runs the reference, or the config that stands for one.

    It runs twice, the second time with poison in the outputs. An element that comes out the same is
    one that a kernel must write, so candidates find poison there. An output whose new values depend
    on its old ones is updated in place, and candidates find the sample's.
    """

    def __init__(
        self, samples: Samples, initial: Sequence[Array], check: Check, truth: Run
    ) -> None:
        self._samples, self._initial, self._check = samples, list(initial), check
        self._outputs = arrays_of(samples, "outputs", check.outputs)
        self._scratch = arrays_of(samples, "scratch", check.scratch)
        self._filled: set[int] = set()
        self._learn(truth)
        # On zeros, adding to an output cannot be told from overwriting it.
        updated = (n for n in self._outputs if n not in self._poisoned)
        self._filled = {
            n for n in updated if float_bytes(initial[n].dtype) and not initial[n].any()
        }
        for number in self._filled:
            self._initial[number] = np.full_like(initial[number], _FILLING)
        if self._filled:
            self._learn(truth)

    def verify(self, run: Run) -> set[int]:
        """Run a candidate, or raise `WrongResultError`. Return the arrays that need restoring."""
        # Any integer may be a right answer, so that only two poisons show an unwritten one.
        has_integers = any(not float_bytes(self._initial[n].dtype) for n in self._poisoned)
        for poison in POISONS if has_integers else POISONS[:1]:
            outcome = run(partial(self._prepare, self._poisoned, poison))
            changed = self._changed(outcome)
            self._judge(outcome, changed, poison)
        return changed - self._poisoned.keys()

    def _learn(self, truth: Run) -> None:
        check = self._check
        plain = self._with_results_in_outputs(truth(partial(self._prepare, {}, 0)))
        answer = partial(RightAnswer, rtol=check.rtol, atol=check.atol)
        written = (self._changed(plain) | set(self._outputs)) - set(self._scratch)
        self._arrays = {n: answer(plain.arrays[n].copy()) for n in sorted(written)}
        self._returned = list(map(answer, plain.returned))
        if not self._arrays and not self._returned:
            whose = "reference" if check.reference else "first config"
            raise InputError(
                f"the {whose} changes no array and returns no value, so there is nothing to "
                "check; list the arguments that it writes in outputs="
            )
        self._poisoned = self._overwritten(truth) if self._outputs else {}

    def _judge(self, outcome: Outcome, changed: set[int], poison: int) -> None:
        for number, answer in self._arrays.items():
            self._compare(self._label(number), outcome.arrays[number], answer, poison)
        others = sorted(changed - self._arrays.keys() - set(self._scratch))
        others = [n for n in others if not self._overlaps_written(n, outcome)]
        results = [("the result", value) for value in outcome.returned]
        if self._returned and not results and self._check.reference:
            # The kernel writes in place what the reference returns.
            results, others = [(self._label(n), outcome.arrays[n]) for n in others], []
        if self._returned and len(results) != len(self._returned):
            raise WrongResultError(f"it gave {len(results)} results, not {len(self._returned)}")
        for (label, value), answer in zip(results, self._returned, strict=False):
            self._compare(label, value, answer, poison)
        for number in others:
            if not (self._returned and number in outcome.returned_arguments):
                advice = "if it is meant to, list it in outputs= or scratch="
                raise WrongResultError(f"the kernel changed {self._label(number)}; {advice}")

    def _compare(self, label: str, actual: Array, answer: RightAnswer, poison: int) -> None:
        right = answer.values
        if actual.shape != right.shape:
            raise WrongResultError(f"{label} has shape {actual.shape}, not {right.shape}")
        if not self._check.reference and actual.dtype != right.dtype:
            raise WrongResultError(f"{label} is {actual.dtype}, not {right.dtype}")
        wrong = answer.wrong(actual, precision_of(actual, right, self._initial))
        is_poison = same_bits(actual, _poison_of(actual, poison))
        if float_bytes(actual.dtype) and is_poison.any():  # a right NaN must still be written
            wrong |= is_poison & ~same_bits(actual, right.astype(actual.dtype))
        if wrong.any():
            at = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
            found = "was left or made from poison" if is_poison[at] else f"is {actual[at]!s}"
            raise WrongResultError(
                f"{np.count_nonzero(wrong)} of {wrong.size} elements are wrong; "
                f"{label}{list(at) or ''} {found}, and should be {right[at]!s}"
            )

    def _with_results_in_outputs(self, outcome: Outcome) -> Outcome:
        """What a reference returns stands for the outputs, in order, and then for the result."""
        if not self._check.reference or len(outcome.returned) < len(self._outputs):
            return outcome
        arrays = list(outcome.arrays)
        for number, value in zip(self._outputs, outcome.returned, strict=False):
            if value.size != arrays[number].size:
                if number in self._changed(outcome):  # it writes them, and returns something else
                    return outcome
                problem = f"the reference gives {self._label(number)} shape {value.shape}"
                raise InputError(f"{problem}, not {arrays[number].shape}")
            arrays[number] = value.reshape(arrays[number].shape)
        return outcome._replace(arrays=arrays, returned=outcome.returned[len(self._outputs) :])

    def _overwritten(self, truth: Run) -> dict[int, Array]:
        """Return, for each output that is not updated in place, which elements are written."""
        everywhere = {n: np.ones(self._initial[n].shape, bool) for n in self._outputs}
        with suppress(RaisedError):  # it has read the poison, then
            probed = self._with_results_in_outputs(truth(partial(self._prepare, everywhere, 0)))
            masks = {
                n: self._written(n, probed.arrays[n]) for n in self._arrays.keys() & everywhere
            }
            return {number: mask for number, mask in masks.items() if mask is not None}
        return {}

    def _written(self, number: int, probed: Array) -> Array | None:
        answer, initial = self._arrays[number], self._initial[number]
        depends = answer.wrong(probed, precision_of(initial, answer.values, self._initial))
        with np.errstate(all="ignore"):
            is_kept = same_bits(answer.values.astype(initial.dtype), initial)
        if (depends & ~is_kept).any():
            return None
        if depends.any() and not self._check.reference:
            at = list(map(int, np.unravel_index(depends.argmax(), depends.shape)))
            raise WrongResultError(
                f"{np.count_nonzero(depends)} of {depends.size} elements are not written, from "
                f"{self._label(number)}{at or ''}; if that is meant, give a reference, or leave it "
                "out of outputs="
            )
        return ~depends

    def _prepare(self, masks: dict[int, Array], poison: int, number: int, array: Array) -> None:
        if number in self._filled:
            array[...] = _FILLING
        if number in masks:
            bits = f"V{array.itemsize}"  # so that no byte is made a proper bool or NaN on the way
            np.copyto(array.view(bits), _poison_of(array, poison).view(bits), where=masks[number])

    def _changed(self, outcome: Outcome) -> set[int]:
        pairs = enumerate(zip(outcome.arrays, self._initial, strict=True))
        return {n for n, (a, b) in pairs if a.dtype != b.dtype or not same_bits(a, b).all()}

    def _overlaps_written(self, number: int, outcome: Outcome) -> bool:
        """Whether an array may have changed only as a view of one that is meant to."""
        written = (outcome.arrays[n] for n in (*self._arrays, *self._scratch))
        return any(np.shares_memory(outcome.arrays[number], array) for array in written)

    def _label(self, number: int) -> str:
        return self._samples.arrays[number].label


def arrays_of(samples: Samples, what: str, selection: Sequence[int | str]) -> list[int]:
    """Return the numbers of the arrays in some arguments, in the arguments' order."""
    numbers = []
    for name in selected(what, selection, samples.names):
        own = [n for n, array in enumerate(samples.arrays) if name in array.arguments]
        if not own:
            raise InputError(f"{what} lists {name}, which is not an array with any elements")
        if any(samples.arrays[n].type.is_read_only for n in own):
            raise InputError(f"{what} lists {name}, which is read-only")
        numbers += own
    return list(dict.fromkeys(numbers))


def _poison_of(array: Array, number: int) -> Array:
    return poison_bytes(array.dtype, number).view(array.dtype).reshape(())
