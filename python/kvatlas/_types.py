from collections.abc import Iterable
from typing import SupportsIndex, TypeAlias

# A list, an array.array, a memoryview, a NumPy array or a PyTorch tensor in host memory.
Integers: TypeAlias = Iterable[SupportsIndex]
