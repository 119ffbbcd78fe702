"""Permuting axes between layouts named by letters, such as NCHW and NHWC."""

from msgspec import Struct

from narrowcast.errors import InputError, UsageError
from narrowcast.storage.tensor import Tensor


class Layout(Struct, frozen=True):
    """A permutation of the last axes. Leading ones that do not move may be absent, or several."""

    axes: tuple[int, ...]

    @classmethod
    def parse(cls, spec: str | None) -> Layout:
        if spec is None:
            return cls(())
        before, _, after = str(spec).strip().upper().partition(":")
        if not (before.isalpha() and sorted(after) == sorted(before) == sorted(set(before))):
            raise UsageError(
                f"--layout {spec!r} must be two orders of the same letters, as in NCHW:NHWC"
            )
        fixed = next((i for i, letter in enumerate(before) if letter != after[i]), len(before))
        return cls(tuple(before.index(letter) - fixed for letter in after[fixed:]))

    def moves(self, tensor: Tensor) -> bool:
        """Tensors with too few axes, such as biases, have no layout."""
        return 0 < len(self.axes) <= len(tensor.shape)

    def apply(self, tensor: Tensor) -> Tensor:
        if not self.moves(tensor):
            return tensor
        if tensor.nbytes != tensor.count * tensor.itemsize:
            raise InputError(
                f"tensor {tensor.name!r} packs {tensor.type_name} values into bytes, so it cannot "
                "be permuted; leave out --layout"
            )
        leading = len(tensor.shape) - len(self.axes)
        return tensor.transposed([*range(leading), *(leading + axis for axis in self.axes)])
