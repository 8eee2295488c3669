import pytest
import torch

from hookscope.engine.shelf import Shelf


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_shelf_gives_back_what_it_got_from_memory_and_from_disk(dtype):
    tensors = torch.randn(4, 3, 5).to(dtype).mT
    with Shelf(budget=tensors[0].nbytes) as shelf:
        for n, tensor in enumerate(changed := tensors.clone()):
            shelf.put(n, tensor)
        changed.zero_()
        assert len(shelf._filed) == 3 and 3 in shelf and 4 not in shelf
        assert all(torch.equal(shelf.get(n), tensors[n]) for n in (2, 0, 3, 1))
