"""Run each trial, and judge how far its result lies from the plain forward's."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
import transformers

from hookscope.apps.check.trials import TRIALS, Subject
from hookscope.core.errors import Disproved, DisprovedWarning, HookscopeError, HookscopeWarning, OutOfStep, first_line
from hookscope.engine.engine import Engine
from hookscope.hooks.sites import Sites
from hookscope.model import quantisers
from hookscope.model.calls import input_device
from hookscope.model.comparison import COARSE, EXACT, Distance, distance
from hookscope.model.compat import torch_api, transformers_api
from hookscope.model.split import team_of

_SENSITIVE = (
    "Changing the last bit of the embeddings moves some of this model's own results by over 10%, so a fault could "
    "hide in the rounding. A dtype with more digits would tell."
)


@dataclass
class Outcome:
    call: str
    case: str
    result: str = ""  # exact, within rounding, refused, WRONG or FAILED
    detail: str = ""
    warnings: list[str] = field(default_factory=list)

    @property
    def is_fault(self) -> bool:
        return self.result in ("WRONG", "FAILED")


def described(subject: Subject) -> list[tuple[str, str]]:
    """The set-up, as a report of a fault needs it."""
    stack = subject.stack
    with Engine.on(stack, subject.options["plan"]) as engine:
        proof = engine.proof(Sites(stack))
    devices = {input_device(stack), *(weight.device for weight in stack.model.parameters())}
    places = [f"{one} ({torch.cuda.get_device_name(one)})" if one.type == "cuda" else str(one) for one in devices]
    kind = str(proof.dtype).removeprefix("torch.") + (", quantised" if quantisers.has_quantised_blocks(stack) else "")
    if team_of(stack).groups:
        kind += f", split over {len(team_of(stack).gathered(None))} processes,"
    return [
        ("Model", subject.source.about["name"]),
        ("Set-up", f"{kind} on {', '.join(sorted(places)).replace('meta', 'offloaded')}"),
        ("Attention", transformers_api.attention_implementation(stack.config) or "the model's own"),
        ("Versions", f"torch {torch.__version__}, transformers {transformers.__version__}"),
        ("Plan", f"{proof.plan}: {proof.reason}"),
    ]


def outcomes(subject: Subject) -> Iterator[Outcome]:
    for (call, case), comparisons in TRIALS.items():
        outcome = Outcome(call, case)
        with warnings.catch_warnings(record=True, action="always", category=HookscopeWarning) as caught:
            try:
                distances = [distance(subject.stack, found, plain) for found, plain in comparisons(subject)]
                outcome.result, outcome.detail = _judged(distances)
                if any(one.allowed > 2 * COARSE for one in distances):
                    outcome.warnings.append(_SENSITIVE)
            except OutOfStep:
                raise
            except HookscopeError as refusal:
                outcome.result, outcome.detail = "refused", str(refusal)
            except Disproved as failure:
                outcome.result, outcome.detail = "WRONG", str(failure)
            except Exception as error:  # the other calls may still work
                outcome.result = "refused" if torch_api.is_out_of_memory(error) else "FAILED"
                outcome.detail = f"{type(error).__name__}: {first_line(error)}"
        if any(one.category is DisprovedWarning for one in caught):
            outcome.result, outcome.detail = "WRONG", "hookscope saw that itself, and went on with the padded plan"
        outcome.warnings += [str(one.message) for one in caught if issubclass(one.category, HookscopeWarning)]
        yield outcome


def _judged(distances: list[Distance]) -> tuple[str, str]:
    worst = max(distances, key=lambda one: (one.is_wrong, one.error))
    if worst.is_wrong:
        return "WRONG", f"{worst.error:.1e}, where rounding explains {worst.allowed:.1e}"
    return "exact" if worst.error <= EXACT else "within rounding", f"{worst.error:.1e}"
