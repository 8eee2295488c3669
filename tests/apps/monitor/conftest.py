import pytest
from support import planted_rows, tiny

import hookscope


@pytest.fixture(scope="session")
def digits(tokenizer):
    """A probe for planted digits, on stretches at layer 1 of `model`."""
    return hookscope.probe(
        hookscope.extract(tiny(), planted_rows(200), tokenizer=tokenizer, tokens="all", layers=1), "label"
    )


@pytest.fixture(scope="session")
def usual():
    return planted_rows(80, seed=2)[::2]
