"""Exact hidden states from any language model, in a fraction of the usual memory."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from hookscope.core.errors import HookscopeError, HookscopeWarning

if TYPE_CHECKING:
    from hookscope.analysis.drift import drift
    from hookscope.analysis.probes import Probe, load_probe, probe
    from hookscope.analysis.projections import project
    from hookscope.api.capture import capture
    from hookscope.api.edits import ablate, edit, knock_out, patch, steer
    from hookscope.api.extract import extract
    from hookscope.api.generate import Reply, generate
    from hookscope.api.gradients import gradients
    from hookscope.api.lens import Lens, logit_lens
    from hookscope.api.score import score
    from hookscope.core.sites import Site
    from hookscope.engine.logprobs import Scores
    from hookscope.explain.attribute import attribute
    from hookscope.explain.result import Attribution
    from hookscope.explain.trace import trace
    from hookscope.explain.traced import Trace
    from hookscope.report.run_study import run_study
    from hookscope.store.activations import Activations, concat, load
    from hookscope.study.studies import Comparison, Study, load_study

__version__ = "0.2.0"
__all__ = [
    "Activations",
    "Attribution",
    "Comparison",
    "HookscopeError",
    "HookscopeWarning",
    "Lens",
    "Probe",
    "Reply",
    "Scores",
    "Site",
    "Study",
    "Trace",
    "ablate",
    "attribute",
    "capture",
    "concat",
    "drift",
    "edit",
    "extract",
    "generate",
    "gradients",
    "knock_out",
    "load",
    "load_probe",
    "load_study",
    "logit_lens",
    "patch",
    "probe",
    "project",
    "run_study",
    "score",
    "steer",
    "trace",
]

# Imported on first use, so that `import hookscope` and `--help` do not wait for torch.
_MODULES = {
    "analysis.drift": ["drift"],
    "analysis.probes": ["Probe", "load_probe", "probe"],
    "analysis.projections": ["project"],
    "api.capture": ["capture"],
    "core.sites": ["Site"],
    "engine.logprobs": ["Scores"],
    "explain.attribute": ["attribute"],
    "explain.result": ["Attribution"],
    "explain.trace": ["trace"],
    "explain.traced": ["Trace"],
    "api.extract": ["extract"],
    "api.generate": ["Reply", "generate"],
    "api.gradients": ["gradients"],
    "api.edits": ["ablate", "edit", "knock_out", "patch", "steer"],
    "api.lens": ["Lens", "logit_lens"],
    "store.activations": ["Activations", "concat", "load"],
    "api.score": ["score"],
    "report.run_study": ["run_study"],
    "study.studies": ["Comparison", "Study", "load_study"],
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'hookscope' has no attribute {name!r}")
    return getattr(import_module(f"hookscope.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
