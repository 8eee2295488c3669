import pytest
import torch

from hookscope.engine.spill import Spill


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_spill_gives_back_what_it_got_from_memory_and_from_disk(dtype):
    tensors = torch.randn(4, 3, 5).to(dtype).mT
    with Spill(budget=tensors[0].nbytes) as spill:
        for n, tensor in enumerate(changed := tensors.clone()):
            spill.put(n, tensor)
        changed.zero_()
        assert len(spill._filed) == 3 and 3 in spill and 4 not in spill
        assert all(torch.equal(spill.get(n), tensors[n]) for n in (2, 0, 3, 1))
