import numpy as np
import pytest
import torch

from hookscope.core.hashing import value_hash


def adding(vector):
    return lambda states: states + torch.from_numpy(vector)


def scaling(scale):
    return type("Scaling", (), {"scale_": scale, "__call__": lambda self, states: states * self.scale_})()


@pytest.mark.parametrize("made", [lambda n: adding(np.full(3, n)), scaling])
def test_a_function_is_known_by_what_it_holds(made):
    assert value_hash(made(1)) == value_hash(made(1)) != value_hash(made(2))


def test_another_operator_is_another_function():
    assert value_hash(lambda x: x + 2) != value_hash(lambda x: x * 2)
