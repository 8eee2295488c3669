"""Exact hidden states from any language model, in a fraction of the usual memory."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from hookscope.errors import HookscopeError, HookscopeWarning

if TYPE_CHECKING:
    from hookscope.analysis.drifting import drift
    from hookscope.analysis.probing import Probe, load_probe, probe
    from hookscope.analysis.projections import project
    from hookscope.capturing import capture
    from hookscope.engine.logprobs import Scores
    from hookscope.explain.attributing import attribute
    from hookscope.explain.attribution import Attribution
    from hookscope.explain.tracing import Trace, trace
    from hookscope.extracting import extract
    from hookscope.generating import Reply, generate
    from hookscope.intervening import knock_out, patch, steer
    from hookscope.lens import Lens, logit_lens
    from hookscope.runs.activations import Activations, load
    from hookscope.scoring import score
    from hookscope.study.experiment import run_study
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
    "Study",
    "Trace",
    "attribute",
    "capture",
    "drift",
    "extract",
    "generate",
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
    "analysis.drifting": ["drift"],
    "analysis.probing": ["Probe", "load_probe", "probe"],
    "analysis.projections": ["project"],
    "capturing": ["capture"],
    "engine.logprobs": ["Scores"],
    "explain.attributing": ["attribute"],
    "explain.attribution": ["Attribution"],
    "explain.tracing": ["Trace", "trace"],
    "extracting": ["extract"],
    "generating": ["Reply", "generate"],
    "intervening": ["knock_out", "patch", "steer"],
    "lens": ["Lens", "logit_lens"],
    "runs.activations": ["Activations", "load"],
    "scoring": ["score"],
    "study.experiment": ["run_study"],
    "study.studies": ["Comparison", "Study", "load_study"],
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'hookscope' has no attribute {name!r}")
    return getattr(import_module(f"hookscope.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
