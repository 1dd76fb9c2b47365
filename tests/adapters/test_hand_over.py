"""Each kind of tensor and container, on the stand-in for a GPU."""

from collections import UserList, UserString, deque

import numpy as np
import pytest
import torch
from tensor_kinds import KINDS, PROTOTYPES, Metres, Opaque, described, make, tagged

import asyncpipe as ap

pytestmark = PROTOTYPES


def hand_over(batch, **options):
    (result,) = ap.source([batch]).to_torch(**options)
    return result


def arguments_of(calls, wanted):
    return [argument for _, call, argument in calls if call == wanted]


def addresses(tensor):
    """Of the memory that a kernel would read."""
    if isinstance(tensor, Opaque):
        parts = [tensor.inner]
    elif tensor.layout is torch.jagged:
        parts = [tensor._values, tensor.offsets(), tensor.lengths()]
    elif tensor.layout is torch.sparse_coo:
        parts = [tensor._indices(), tensor._values()]
    elif tensor.layout is torch.sparse_csr:
        parts = [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    elif tensor.layout is torch.sparse_bsc:
        parts = [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    elif tensor.is_quantized and tensor.qscheme() == torch.per_channel_affine:
        parts = [tensor, tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()]
    else:
        parts = [tensor]
    return {part.untyped_storage().data_ptr() for part in parts if part is not None}


@pytest.mark.parametrize("pin", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_it_arrives_as_it_was_and_all_its_memory_is_held(cuda_calls, kind, pin):
    sent = make(kind)
    arrived = hand_over(sent, device="cuda", pin_memory=pin)
    assert described(arrived) == described(sent) == described(make(kind))
    assert addresses(arrived) <= set(arguments_of(cuda_calls, "hold"))


@pytest.mark.parametrize("kind", KINDS)
def test_it_is_pinned_unless_its_class_gives_no_way(cuda_calls, kind):
    sent = make(kind)
    arrived = hand_over(sent, pin_memory=True)
    assert described(arrived) == described(sent)
    assert bool(addresses(arrived) - addresses(sent)) == (kind != "wrapper")


@pytest.mark.parametrize("kind", KINDS)
def test_a_pinning_function_may_return_it(cuda_calls, kind):
    dataset = ap.source([0, 1]).to_torch(pin_memory=lambda start: make(kind, start))
    assert list(map(described, dataset)) == [described(make(kind, n)) for n in (0, 1)]


@pytest.mark.parametrize("kind", ["subclass", "bare subclass", "boxes"])
def test_a_subclass_keeps_its_type_and_attributes_on_any_device(kind):
    sent = make(kind)
    arrived = hand_over(sent, device="meta")
    assert (type(arrived), vars(arrived), arrived.is_meta) == (type(sent), vars(sent), True)


def test_a_tensor_that_a_subclass_moves_by_itself_is_held_too(cuda_calls):
    class WithMask(torch.Tensor):
        def to(self, *args, **options):
            result = super().to(*args, **options)
            result.mask = self.mask.to(*args, **options)
            return result

    sent = tagged(torch.ones(2), WithMask)
    sent.mask = torch.ones(2)
    arrived = hand_over(sent, device="cuda")
    assert (arrived.unit, arrived.mask is sent.mask) == ("m", False)
    assert arrived.mask.data_ptr() in arguments_of(cuda_calls, "hold")


def test_a_pinning_function_may_give_subclasses_over_parts_of_one_buffer(cuda_calls):
    buffer = torch.arange(3).as_subclass(Metres)
    dataset = ap.source(range(3)).to_torch(pin_memory=lambda n: buffer[n])
    assert list(map(int, dataset)) == [0, 1, 2]


def test_jagged_tensors_that_share_offsets_can_still_be_combined(cuda_calls):
    first = make("jagged")
    a, b = hand_over([first, first * 2], device="cuda")
    assert described(a + b) == described(first * 3)


@pytest.mark.parametrize("kind", ["sliced", "quantized, a row"])
def test_only_the_elements_of_a_view_are_pinned(cuda_calls, kind):
    arrived = hand_over(make(kind), pin_memory=True)
    assert arrived.untyped_storage().nbytes() == arrived.nbytes


def test_channels_last_stays_so(cuda_calls):
    sent = torch.ones(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    assert hand_over(sent, device="cuda").stride() == sent.stride()


def test_any_sequence_keeps_its_type_and_attributes(cuda_calls):
    class Named(list):
        def __init__(self, name, members):
            super().__init__(members)
            self.name = name

    x = torch.ones(1)
    sent = [deque([x], maxlen=3), UserList([x]), Named("a", [x]), x.max(0)]
    arrived = hand_over(sent, device="cuda")
    assert list(map(type, arrived)) == list(map(type, sent))
    assert (arrived[0].maxlen, arrived[2].name) == (3, "a")
    assert {each[0].data_ptr() for each in arrived} <= set(arguments_of(cuda_calls, "hold"))
    assert all(each[0] is x for each in sent[:3])


def test_sequences_that_hold_no_tensors_are_left_alone(cuda_calls):
    sent = [range(3), bytearray(2), UserString("text"), torch.Size([2, 3])]
    arrived = hand_over(sent, device="cuda")
    assert [(type(each), each) for each in arrived] == [(type(each), each) for each in sent]


def test_a_big_endian_array_becomes_a_tensor():
    assert hand_over(np.arange(3, dtype=">i4"), device="cpu").tolist() == [0, 1, 2]
