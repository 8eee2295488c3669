import torch

from hookscope.model.blocks import find_stack
from hookscope.model.comparison import distance


def test_one_wrong_vector_among_many_is_wrong(model):
    plain, found = torch.ones(1000, 8), torch.ones(1000, 8)
    assert not distance(find_stack(model), {"x": found}, {"x": plain}).is_wrong
    found[7] *= 1.01
    assert distance(find_stack(model), {"x": found}, {"x": plain}).is_wrong
