# The public names. lazy-loader reads this file, and imports each on its first use.
from .analysis.drift import drift as drift
from .analysis.lenses import Lens as Lens
from .analysis.patterns import Pattern as Pattern
from .analysis.predictions import Predictions as Predictions
from .analysis.probe_fitting import probe as probe
from .analysis.probes import Probe as Probe
from .analysis.probes import load_probe as load_probe
from .analysis.projections import project as project
from .analysis.readings import Readings as Readings
from .api.attention import attention as attention
from .api.capture import capture as capture
from .api.edits import ablate as ablate
from .api.edits import edit as edit
from .api.edits import edit_attention as edit_attention
from .api.edits import knock_out as knock_out
from .api.edits import patch as patch
from .api.edits import steer as steer
from .api.extract import extract as extract
from .api.generate import generate as generate
from .api.gradients import gradients as gradients
from .api.lens import logit_lens as logit_lens
from .api.load_model import load_model as load_model
from .api.predict import predict as predict
from .api.read import read as read
from .api.replies import Reply as Reply
from .api.score import score as score
from .api.trace import trace as trace
from .api.traced import Trace as Trace
from .apps.explain.attribute import attribute as attribute
from .apps.explain.result import Attribution as Attribution
from .apps.monitor.result import Scan as Scan
from .apps.monitor.result import load_scan as load_scan
from .apps.monitor.scan import scan as scan
from .apps.study.run_study import run_study as run_study
from .apps.study.studies import Comparison as Comparison
from .apps.study.studies import Study as Study
from .apps.study.studies import load_study as load_study
from .core.errors import HookscopeError as HookscopeError
from .core.errors import HookscopeWarning as HookscopeWarning
from .core.sites import Site as Site
from .engine.logprobs import Scores as Scores
from .store.activations import Activations as Activations
from .store.opening import concat as concat
from .store.opening import load as load

__version__: str
__all__: list[str]
