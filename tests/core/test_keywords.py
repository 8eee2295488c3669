import inspect
import pickle

import numpy as np
import pytest

import hookscope
from hookscope import HookscopeError

CALLS = [name for name in hookscope.__all__ if name.islower()]


@pytest.mark.parametrize("name", CALLS)
def test_every_call_names_the_nearest_keyword(name):
    call = getattr(hookscope, name)
    parameters = inspect.signature(call).parameters
    assert all(one.kind is not one.VAR_KEYWORD for one in parameters.values())
    longest = max(parameters, key=len)
    with pytest.raises(HookscopeError, match=f"{name}.*'{longest}x'. Did you mean '{longest}'") as raised:
        call(**{f"{longest}x": 1})
    assert isinstance(raised.value, TypeError)
    assert pickle.loads(pickle.dumps(call)) is call


def test_a_keyword_of_another_call_is_refused(model):
    with pytest.raises(HookscopeError, match="Did you mean 'layers'"):
        hookscope.extract(model, [[5]], layer=1)
    with pytest.raises(HookscopeError, match="It takes model, prompts.*chunk_tokens"):
        hookscope.score(model, [[5]], [[6]], overwrite=True)


def test_numpy_numbers_are_numbers(model, tmp_path):
    plain = {"temperature": 0.5, "top_k": 5, "seed": 1, "chunk_tokens": 4}
    theirs = {name: np.array([value])[0] for name, value in plain.items()}
    assert hookscope.generate(model, [[5, 6]], np.int64(3), **theirs) == hookscope.generate(model, [[5, 6]], 3, **plain)
    hookscope.extract(model, [[5, 6]], out=tmp_path, shard_rows=np.int32(2), max_length=np.uint8(9))
    assert hookscope.extract(model, [[5, 6]], out=tmp_path, shard_rows=2, max_length=9).manifest["complete"]
