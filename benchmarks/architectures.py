"""`extract`, `capture`, `score` and `generate` against the plain forward, on a tiny model of every causal LM type.

python benchmarks/architectures.py [TYPE ...] > docs/architectures.md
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
from hookscope.apps.bench.cases import worst_error
from hookscope.model.blocks import find_stack

EXACT = 1e-4
_IDS = np.random.default_rng(1).integers(5, VOCABULARY // 2, 200).tolist()
# Longer than the engine's proof, and than the sliding windows.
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


def prediction_error(model: Any) -> float:
    """The worst token's in `score`; or 1 if `generate` takes a token that is not the likeliest."""
    answers = [_IDS[n : n + 3] for n in range(len(PROMPTS))]
    scores, replies, errors = hookscope.score(model, PROMPTS, answers), hookscope.generate(model, PROMPTS[2:4], 3), []

    def after(ids: list[int]) -> torch.Tensor:
        return model(input_ids=torch.tensor([ids]), use_cache=False).logits[0, -1].log_softmax(-1)

    for prompt, answer, found in zip(PROMPTS, answers, scores.per_token):
        errors += [abs(found[n] - float(after(prompt + answer[:n])[token])) for n, token in enumerate(answer)]
    for prompt, reply in zip(PROMPTS[2:4], replies):
        errors += [float(after(prompt + reply.ids[:n]).argmax() != token) for n, token in enumerate(reply.ids)]
    return max(errors)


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
    expected, plan = np.stack([plain(model, ids) for ids in PROMPTS]), acts.manifest["plan"]
    extracted, capture_error = worst_error(acts.numpy(), expected), worst_error(watched, expected)
    warned = any(warning.category is hookscope.HookscopeWarning for warning in caught)
    if not (extracted < EXACT and (capture_error < EXACT or warned)):
        return "WRONG", f"extract {extracted:.0e}, capture {capture_error:.0e}"
    try:
        predicted = prediction_error(model)
    except hookscope.HookscopeError as reason:
        return f"exact {plan['name']}; no score", str(reason)
    detail = f"extract {extracted:.0e}, capture {capture_error:.0e}, score {predicted:.0e}; {plan['reason']}"
    return f"exact {plan['name']}" if predicted < EXACT else "WRONG", detail


def main() -> int:
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", hookscope.HookscopeWarning)  # a failure that the proof did not foresee
    results = defaultdict(list)
    for model_type in sys.argv[1:] or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        try:
            result, detail = verdict(model_type)
        except Exception as error:
            result, detail = "CRASHED", repr(error)[-200:]
        results[result].append(model_type)
        print(f"{model_type}: {result}: {detail:.200}", file=sys.stderr)
    print("# Every architecture\n\nMade by `python benchmarks/architectures.py`; [models.md](models.md) explains it.")
    print(f"These are the causal LM types of transformers {transformers.__version__}.\n")
    print("| Result | Count | Types |\n|---|---|---|")
    for result, names in sorted(results.items()):
        print(f"| {result} | {len(names)} | {', '.join(names)} |")
    return int("WRONG" in results or "CRASHED" in results)


if __name__ == "__main__":
    with torch.no_grad():
        sys.exit(main())
