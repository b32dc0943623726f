"""The flat tensors in which gradients are all-reduced. They are the gradients' only memory.

A backward pass allocates a bucket, and each `.grad` is moved into it. The bucket keeps no reference once it
has been reduced, so `zero_grad()` frees it, and a gradient that the script has kept is never overwritten.

Uses torch's private `_foreach_copy_` and `_foreach_mul_`.
"""

import math

import torch
from torch import Tensor

# DDP's size: large enough to fill a link, small enough to be sent while the backward pass goes on.
BUCKET_BYTES = 25 * 2**20
# From this many values on, reading a gradient only once saves more than a call of its own costs.
LARGE = 2**14
# A gradient exists twice while it is moved. On a GPU, one above this share of all is reduced where it is.
MAX_MOVED_SHARE = 1 / 16
# Fused optimizers and Inductor take a slower path for a GPU tensor that is aligned to fewer bytes.
GPU_ALIGNMENT = 16


class Bucket:
    """One all-reduce. Its members are parameters, and last any other tensors that are sent with them."""

    def __init__(self, members: dict[int, Tensor], parameters: int, share: float) -> None:
        """Members with a number below `parameters` are parameters. A gradient is sent times `share`."""
        self.numbers = list(members)
        self.parameters = {number: member for number, member in members.items() if number < parameters}
        first = members[self.numbers[0]]
        self.device, self._dtype, self._share = first.device, first.dtype, share
        unit = max(1, GPU_ALIGNMENT // first.element_size()) if first.is_cuda else 1
        # Each member's shape, strides and offset. The strides are those that autograd gives its gradient.
        self._places: dict[int, tuple[torch.Size, tuple[int, ...], int]] = {}
        self._size = 0
        for number, member in members.items():
            offset = math.ceil(self._size / unit) * unit
            self._places[number] = member.shape, torch.empty_like(member, device="meta").stride(), offset
            self._size = offset + member.numel()
        # A CUDA graph reads and writes gradients at the addresses that they had in its capture.
        self.keeps_addresses = False
        # The address of the last flat tensor, and the parameters whose gradients were left in it.
        self._address = 0
        self._lent: set[int] = set()
        self._flat: Tensor | None = None
        # In this round: whether the flat tensor is new, and the gradients that must stay where they are.
        self._is_fresh = False
        self._unmovable: set[int] = set()
        # The parameters that have been added. Their gradients are in the flat tensor, or copied, or None.
        self.added: set[int] = set()
        self._inside: set[int] = set()
        self._copied: dict[int, Tensor] = {}

    def begin(self, owns_gradients: bool) -> None:
        """Before a round. Gradients that are being accumulated are still in the last round's flat tensor."""
        self._flat, self.added, self._inside, self._copied = None, set(), set(), {}
        self._is_fresh = False
        existing = {n: gradient for n, p in self.parameters.items() if (gradient := p.grad) is not None}
        in_place = {n for n in self._lent & existing.keys() if self._is_at(n, existing[n], self._address)}
        if in_place and in_place == self._lent:
            self._flat = self._storage_of(existing[min(in_place)])
        # The script has assigned the others, and may reach their memory by other names.
        others = set() if owns_gradients else existing.keys() - in_place
        self._unmovable = set(existing) if self.keeps_addresses else others

    @property
    def is_copy(self) -> bool:
        """Whether all its members have memory of their own, to which the average is copied back."""
        return len(self._copied) == len(self.numbers) and not any(g.is_sparse for g in self._copied.values())

    def zeros(self) -> Tensor:
        return torch.zeros(self._size, dtype=self._dtype, device=self.device)

    def place(self, number: int, flat: Tensor | None = None) -> Tensor:
        """A member's part of the flat tensor."""
        return (self._allocated() if flat is None else flat).as_strided(*self._places[number])

    def add(self, numbers: list[int]) -> None:
        """Put this rank's share of these parameters' gradients into the flat tensor."""
        places, sources, scaled = [], [], []
        moved: list[tuple[Tensor, Tensor]] = []
        self.added.update(numbers)
        for number in numbers:
            if (gradient := self.parameters[number].grad) is None:
                self.place(number).zero_()
                continue
            if self._flat is None and len(self.numbers) == 1 and self._is_at(number, gradient):
                self._flat = self._storage_of(gradient)
            place, is_plain = self._allocated().as_strided(*self._places[number]), self._is_plain(gradient)
            if is_plain and not self._is_fresh and gradient.data_ptr() == place.data_ptr():
                self._inside.add(number)
                scaled.append(place)
                continue
            source = gradient.to_dense() if not is_plain and gradient.is_sparse else gradient
            # Divided before the sum, which could overflow in half precision.
            if source.numel() >= LARGE:
                torch.mul(source, self._share, out=place)
            else:
                places.append(place)
                sources.append(source)
            if is_plain and number not in self._unmovable:
                self._inside.add(number)
                moved.append((gradient, place))
            else:
                self._copied[number] = gradient
        if places:
            torch._foreach_copy_(places, sources)
        if places or scaled:
            torch._foreach_mul_(places + scaled, self._share)
        # The gradient stays the same object, and becomes no autograd view, on which `detach_()` would fail.
        for gradient, place in moved:
            gradient.data = place

    def complete(self) -> Tensor:
        """The tensor to all-reduce."""
        self.add([number for number in self.parameters if number not in self.added])
        return self._allocated()

    def hand_over(self, used: set[int], sparse: set[int]) -> None:
        """After the all-reduce. A gradient that no rank has used keeps its value, which may be None."""
        if self._flat is None:
            return
        gradients, places = [], []
        self._address, self._lent = self._flat.data_ptr(), self._inside
        for number in used & (self.parameters.keys() - self._inside):
            if number in sparse:
                self.parameters[number].grad = self.place(number).to_sparse(1)
            elif number in self._copied:
                gradients.append(self._copied[number])
                places.append(self.place(number))
            else:
                self.parameters[number].grad = self.place(number).data
                self._lent.add(number)
        if gradients:
            torch._foreach_copy_(gradients, places)
        self._flat, self._copied = None, {}

    def _allocated(self) -> Tensor:
        if self._flat is None:
            self._flat, self._is_fresh = self.zeros(), True
        return self._flat

    def _is_plain(self, gradient: Tensor) -> bool:
        """With create_graph=True a gradient is part of a graph, and autograd may have saved it."""
        is_dense = type(gradient) is Tensor and gradient.layout is torch.strided
        return is_dense and gradient.dtype is self._dtype and not gradient.requires_grad

    def _is_at(self, number: int, gradient: Tensor, address: int | None = None) -> bool:
        """Whether the gradient is in its place in a storage of this bucket's size, at `address` if given."""
        if not self._is_plain(gradient):
            return False
        storage = gradient.untyped_storage()
        return (
            address in (None, storage.data_ptr())
            and storage.nbytes() == self._size * gradient.element_size()
            and (gradient.shape, gradient.stride(), gradient.storage_offset()) == self._places[number]
        )

    def _storage_of(self, gradient: Tensor) -> Tensor:
        return gradient.data.as_strided((self._size,), (1,), 0)


def fill(numbers: list[int], members: list[Tensor]) -> list[list[int]]:
    """Group tensors of one device and type into buckets, in the order in which those become complete."""
    max_moved = min(BUCKET_BYTES, MAX_MOVED_SHARE * sum(m.nbytes for m in members if m.is_cuda))
    groups: list[list[int]] = []
    filling: dict[object, tuple[list[int], int]] = {}
    for number in numbers:
        member = members[number]
        if member.is_cuda and member.numel() >= LARGE and member.nbytes > max_moved:
            groups.append([number])
            continue
        kind = member.device, member.dtype
        group, size = filling.get(kind, ([], BUCKET_BYTES))
        if size >= BUCKET_BYTES:
            group, size = [], 0
            groups.append(group)
        group.append(number)
        filling[kind] = group, size + member.nbytes
    place = {number: i for i, number in enumerate(numbers)}
    return sorted(groups, key=lambda group: place[group[-1]])
