"""Both ways in against the plain forward, on a tiny random model of every causal LM type in transformers.

python benchmarks/architectures.py [TYPE ...]
"""

import sys
import warnings
from collections import defaultdict
from typing import Any

import numpy as np
import torch
import transformers
from tiny_models import VOCABULARY, build
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import hookscope
from hookscope.bench.cases import worst_error
from hookscope.model.blocks import find_stack

EXACT = 1e-4
_IDS = np.random.default_rng(1).integers(5, VOCABULARY // 2, 200).tolist()
# Longer than the engine's probe, and than the sliding windows.
PROMPTS = [_IDS[:90], _IDS[:40] + _IDS[100:130], _IDS[:25], _IDS[140:147], _IDS[150:200]]


def plain(model: Any, ids: list[int]) -> np.ndarray:
    """The last token by plain hooks, [layers, hidden]. Where the model gives `hidden_states`, they must agree."""
    blocks, states = find_stack(model).blocks, []

    def keep(value: Any) -> None:
        states.append((value[0] if isinstance(value, tuple | list) else value)[0, len(ids) - 1].numpy().copy())

    handles = [block.register_forward_hook(lambda _b, _a, output: keep(output)) for block in blocks]
    handles.append(
        blocks[0].register_forward_pre_hook(lambda _b, a, k: keep(a or k["hidden_states"]), with_kwargs=True)
    )
    own = model(input_ids=torch.tensor([ids]), use_cache=False, output_hidden_states=True).hidden_states
    for handle in handles:
        handle.remove()
    if own and not any(np.allclose(states[1], state[0, -1], atol=1e-5) for state in own[:3] if state.ndim == 3):
        raise ValueError("the blocks found do not give the model's own hidden_states")
    return np.stack(states)


def captured(model: Any) -> np.ndarray:
    mask = torch.arange(max(map(len, PROMPTS))) < torch.tensor([len(ids) for ids in PROMPTS])[:, None]
    ids = torch.ones_like(mask, dtype=torch.long).masked_scatter(mask, torch.tensor(sum(PROMPTS, [])))
    with hookscope.capture(model) as cap:
        model(input_ids=ids, attention_mask=mask.long(), use_cache=False)
    return cap.activations.numpy()


def verdict(model_type: str) -> tuple[str, str]:
    try:
        model = build(model_type)
    except ValueError as reason:
        return "not buildable", str(reason)
    try:
        acts = hookscope.extract(model, PROMPTS, chunk_tokens=128)
        with warnings.catch_warnings(record=True, action="always", category=hookscope.HookscopeWarning) as caught:
            watched = captured(model)
    except hookscope.HookscopeError as reason:
        return "refused", str(reason)
    expected = np.stack([plain(model, ids) for ids in PROMPTS])
    errors = worst_error(acts.numpy(), expected), worst_error(watched, expected)
    detail = f"extract {errors[0]:.0e}, capture {errors[1]:.0e}; {acts.manifest['plan']['reason']}"
    if errors[0] < EXACT and errors[1] < EXACT:
        return f"exact {acts.manifest['plan']['name']}", detail
    if errors[0] < EXACT and any(warning.category is hookscope.HookscopeWarning for warning in caught):
        return "exact by extract; capture warns that padding changes the model", detail
    return "WRONG", detail


def main() -> int:
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    results = defaultdict(list)
    for model_type in sys.argv[1:] or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        try:
            result, detail = verdict(model_type)
        except Exception as error:
            result, detail = "CRASHED", repr(error)
        results[result].append(model_type)
        print(f"{model_type}: {result}: {detail:.200}", file=sys.stderr)
    print(f"transformers {transformers.__version__}\n\n| Result | Count | Types |\n|---|---|---|")
    for result, names in sorted(results.items()):
        print(f"| {result} | {len(names)} | {', '.join(names)} |")
    return int("WRONG" in results or "CRASHED" in results)


if __name__ == "__main__":
    with torch.no_grad():
        sys.exit(main())
