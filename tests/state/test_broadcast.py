"""Packing a state for the other ranks, without ranks."""

import torch

from runner.state.broadcast import buckets, put_tensors, receive_packed, send_packed, take_tensors


def test_what_is_pickled_for_the_other_ranks_holds_no_tensor():
    large = torch.ones(10**5)
    outline, tensors = take_tensors({"model": {"a": large, "tied": large}, "step": 3})
    assert (len(outline) < 100, len(tensors)) == (True, 1)
    assert put_tensors(outline, ["sent"]) == {"model": {"a": "sent", "tied": "sent"}, "step": 3}


def test_small_tensors_travel_together_and_a_large_one_alone():
    assert list(buckets([8] * 5000 + [2**23, 0, 8])) == [range(5000), range(5000, 5001), range(5001, 5003)]
    sent = [torch.tensor(True), torch.ones(0, 2), torch.arange(6.0).view(2, 3).t(), torch.tensor([1j]).conj()]
    received, messages = [torch.empty(tensor.shape, dtype=tensor.dtype) for tensor in sent], []
    send_packed(sent, messages.append)
    receive_packed(received, lambda message: message.copy_(messages.pop()))
    torch.testing.assert_close(received, sent)
    assert not messages
