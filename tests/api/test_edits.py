import pytest
import torch
from support import EXACT, HIDDEN, alone, blocks_of, branching, footprint, padded, worst

import hookscope
from hookscope import HookscopeError

PROMPTS = branching()
VECTORS = torch.randn(len(PROMPTS), HIDDEN, generator=torch.Generator().manual_seed(0))


def by_hand(model, layer, change):
    """A plain hook that calls `change(state, row)`, each prompt alone."""
    rows, blocks = [], blocks_of(model)
    for row, ids in enumerate(PROMPTS):

        def edited(state, row=row):
            change(state := state.clone(), row)
            return state

        with (
            blocks[layer - 1].register_forward_hook(lambda _m, _a, output: edited(output))
            if layer
            else blocks[0].register_forward_pre_hook(lambda _m, args: (edited(args[0]), *args[1:]))
        ):
            rows.append(alone(model, [ids]))
    return torch.cat(rows)


@pytest.fixture(params=["block-wise", "padded", "capture", "generate"])
def read(request):
    def run(model):
        if request.param in ("block-wise", "padded"):
            return hookscope.extract(model, PROMPTS, plan=request.param, chunk_tokens=16).tensor()
        with torch.no_grad(), hookscope.capture(model) as cap:
            if request.param == "capture":
                model(**padded(PROMPTS))
            else:
                model.generate(**padded(PROMPTS, "left"), max_new_tokens=3, num_beams=2)
        return cap.activations.tensor()

    return run


@pytest.mark.parametrize("layer", [0, 1, 3])
@pytest.mark.parametrize("per_row", [False, True])
@pytest.mark.parametrize("kind", ["all", "last", "patch"])
def test_edits_match_a_plain_hook_and_stay_in_their_row(model, read, kind, per_row, layer):
    values, before = VECTORS if per_row else VECTORS[0], footprint(model)
    if kind == "patch":
        expected = by_hand(model, layer, lambda state, row: state[0, -1].copy_(VECTORS[row * per_row]))
        edit = hookscope.patch(model, layer=layer, state=values)
    else:
        start = -1 if kind == "last" else 0
        expected = by_hand(model, layer, lambda state, row: state[0, start:].add_(2 * VECTORS[row * per_row]))
        edit = hookscope.steer(model, layer=layer, vector=values, scale=2, tokens=kind)
    with edit:
        assert worst(read(model), expected) < EXACT
    assert footprint(model) == before


def test_scale_zero_changes_no_bit(model, read):
    plain = read(model)
    with hookscope.steer(model, layer=1, vector=VECTORS, scale=0):
        assert torch.equal(read(model), plain)


def test_edits_nest_in_order_also_inside_capture(model):
    with (
        hookscope.capture(model) as cap,
        hookscope.patch(model, layer=2, state=VECTORS),
        hookscope.steer(model, layer=2, vector=VECTORS[0].numpy()),
    ):
        model(**padded(PROMPTS))
    assert worst(cap.activations.layer(2), VECTORS + VECTORS[0]) < 1e-6


def test_patching_the_last_layer_gives_the_donors_logits(model):
    donor = hookscope.extract(model, PROMPTS[:1])
    with hookscope.patch(model, layer=-1, state=donor.layer(-1)):
        logits = model(torch.tensor(PROMPTS[1:2])).logits[0, -1]
    assert worst(logits.detach(), model(torch.tensor(PROMPTS[:1])).logits[0, -1].detach()) < EXACT


@pytest.mark.parametrize("cache", [True, False])
@pytest.mark.parametrize("kind", ["steer", "patch"])
def test_under_generate_steer_goes_on_and_patch_acts_once(model, kind, cache):
    ids = PROMPTS[1]

    def change(_module, _args, output):
        output = output + VECTORS[0] * (kind == "steer")
        if kind == "patch":
            output[:, len(ids) - 1] = VECTORS[0]
        return output

    given = {"vector" if kind == "steer" else "state": VECTORS[0]}
    with getattr(hookscope, kind)(model, layer=1, **given):
        found = model.generate(
            torch.tensor([ids]), max_new_tokens=4, use_cache=cache, output_logits=True, return_dict_in_generate=True
        )
    with torch.no_grad(), blocks_of(model)[0].register_forward_hook(change):
        expected = model(found.sequences).logits[0, len(ids) - 1 : -1]
    assert worst(torch.cat(found.logits), expected) < EXACT


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"vector": torch.ones(5)}, "has width 5.*has width 32"),
        ({"vector": VECTORS[:3]}, "3 vectors, but there are 7 rows"),
        ({"vector": VECTORS / 0}, "NaN or infinity"),
        ({"layer": 9}, "out of range"),
    ],
)
def test_bad_edits(model, read, options, message):
    with (
        pytest.raises(HookscopeError, match=message),
        hookscope.steer(model, **{"layer": 1, "vector": VECTORS} | options),
    ):
        read(model)
