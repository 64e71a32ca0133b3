"""RoI align: a fixed grid of features for each box of an image."""

import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field

from tuner.core.dtypes import DType
from tuner.core.errors import ArrayError
from tuner.core.fields import Dims, Pair, one_of
from tuner.core.op import EPSILON, Array
from tuner.core.tensor_type import TensorType
from tuner.ops.registry import register_op
from tuner.ops.shaped import ManyInputOp

MOST_SAMPLES = 2**16  # along one side of a cell


@register_op
class RoiAlign(ManyInputOp):
    """Its inputs are x in NCHW, boxes of (left, top, right, bottom), and each box's image number,
    which one image does without.

    A cell is the mean of `samples` by `samples` bilinear samples; with 0, of one for each pixel.
    `aligned` takes pixels' centres to lie at the halves.
    """

    name: ClassVar[str] = "roi_align"

    shapes: Annotated[tuple[Dims, ...], Field(min_length=2, max_length=3)]
    output_size: Pair
    scale: float = 1.0
    samples: Annotated[int, Field(ge=0, le=MOST_SAMPLES)] = 0
    aligned: bool = True
    index_dtype: Annotated[str, one_of("float32", "int32", "int64")] = "float32"

    def input_types(self) -> dict[str, TensorType]:
        types = super().input_types()
        return types | {name: TensorType(self.shapes[2], self.index_dtype) for name in [*types][2:]}

    @classmethod
    def infer_dtypes(cls, *dtypes: DType | None) -> dict[str, Any]:
        numbering = {"index_dtype": dtypes[2].name} if len(dtypes) > 2 and dtypes[2] else {}
        return super().infer_dtypes(*dtypes[:2]) | numbering

    def shape(self) -> Sequence[int]:
        x, boxes, *images = self.shapes
        if len(x) != 4 or len(boxes) != 2 or boxes[1] != 4 or 0 in x[2:]:
            raise ValueError("it takes x (n, c, h, w) and boxes (count, 4)")
        if images != [boxes[:1]] and (images or x[0] != 1):
            raise ValueError("each box needs the number of its image")
        return boxes[0], x[1], *self.output_size

    def value_check(self) -> Callable[..., None]:
        return self._check_boxes

    def random_inputs(self, rng: np.random.Generator) -> dict[str, Array]:
        """Boxes of every size, some of which overhang their image."""
        (batch, _, height, width), (boxes, _) = self.shapes[:2]
        corners = np.sort(rng.uniform(-0.1, 1.1, (boxes, 2, 2)), axis=1) * (width, height)
        own = {"x1": corners.reshape(-1, 4) / self.scale, "x2": rng.integers(batch, size=boxes)}
        arrays = super().random_inputs(rng)
        return {name: np.asarray(own.get(name, a), a.dtype) for name, a in arrays.items()}

    def tolerance(self, expected: Array) -> Array:
        # A sample's place is rounded too.
        return np.asarray(super().tolerance(expected) + 8 * EPSILON * sum(self.shapes[0][2:]))

    def _check_boxes(self, x: Array, boxes: Array, images: Array | None = None) -> None:
        if images is not None and not np.isin(images, range(len(x))).all():
            raise ArrayError(f"a box's image number must be from 0 to {len(x) - 1}")
        if not np.isfinite(boxes).all():
            raise ArrayError("a box has a corner that is not a finite number")

    def reference(self, x: Array, boxes: Array, images: Array | None = None) -> Array:
        self._check_boxes(x, boxes, images)
        images = np.zeros(len(boxes)) if images is None else images
        y = np.empty(self.shape())
        for box, (left, top, right, bottom) in enumerate(boxes * self.scale - self.aligned / 2):
            rows = self._weights(top, bottom, self.output_size[0], x.shape[2])
            columns = self._weights(left, right, self.output_size[1], x.shape[3])
            # Only the pixels that are sampled may count, or a NaN elsewhere would spread.
            down, across = (np.flatnonzero(weights.any(axis=0)) for weights in (rows, columns))
            seen = x[int(images[box])][:, down[:, None], across]
            y[box] = rows[:, down] @ seen @ columns[:, across].T
        return y

    def _weights(self, start: float, stop: float, cells: int, size: int) -> Array:
        """Return each pixel's weight in each cell along one axis.

        Bilinear sampling is separable.
        """
        cell = (stop - start if self.aligned else max(stop - start, 1)) / cells
        samples = self.samples or min(max(math.ceil(cell), 0), MOST_SAMPLES)
        places = start + (np.arange(cells * samples) + 0.5) * cell / max(samples, 1)
        share = ((places >= -1) & (places <= size)) / max(samples, 1)
        places = places.clip(0, size - 1)
        low, owners = places.astype(int), np.repeat(np.arange(cells), samples)
        weights = np.zeros((cells, size + 1))
        np.add.at(weights, (owners, low), (1 - places + low) * share)
        np.add.at(weights, (owners, low + 1), (places - low) * share)
        return weights[:, :size]

    @classmethod
    def channel_axis(cls, **attributes: object) -> int:
        return 1
