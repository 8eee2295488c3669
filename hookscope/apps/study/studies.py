"""A finished study, or the same study of several models, as Python sees it."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure
from msgspec import Struct

from hookscope.analysis.plots import plot_curves
from hookscope.apps.study import tables
from hookscope.apps.study.findings import all_findings, quick_findings
from hookscope.apps.study.findings.compared import Compared, compared_findings
from hookscope.apps.study.result import Result
from hookscope.apps.study.stored import holds_study
from hookscope.core.errors import HookscopeError, listing
from hookscope.core.keywords import public
from hookscope.store.files import names_in, read_json
from hookscope.store.opening import load

MODELS = "models.json"


class Study:
    """One model's study.

    study = hookscope.load_study("runs/study")
    study.findings    # each question with its answer
    study.answers, study.drift, study.conditions, study.kinds, study.probes, study.causal    # DataFrames
    study.compare(against="control")

    Each table but `kinds` is also a CSV file of its name in the study's folder. These are their columns:

    - drift: condition, site, layer, metric, mean, low, high, n
    - answers: task, condition, answer (the reply), expected, correct, cut_off, logprob, prompt, the file's own,
      outcome, margin
    - conditions and kinds: condition, against, n; accuracy, accuracy_change, logprob_change and margin_change, each
      with _low and _high; right, wrong, unclear
    - probes: reads (context, bare or lengths), site, layer, auroc, low, high, p, n
    - causal: measure, edit, layer, restored, low, high, n
    - models, of a `Comparison`: model, condition, layer, depth, metric, mean, low, high
    """

    def __init__(self, folder: Path, probed: bool = True) -> None:
        self.folder, self.report, self.probed = folder, folder / "report.html", probed
        self.activations = load(folder)
        self.result = Result(self.activations, folder)

    def __repr__(self) -> str:
        model, conditions = self.activations.manifest["model"]["name"], ", ".join(self.result.conditions)
        return f"<Study: {model}, {len(self.result.tasks)} tasks under {conditions}>"

    @cached_property
    def findings(self) -> dict[str, str]:
        """Each question with its answer."""
        found = all_findings(self.result) if self.probed else quick_findings(self.result)
        return {finding.question: finding.text for finding in found.values()}

    @cached_property
    def answers(self) -> pd.DataFrame:
        """A row for each task and condition, with the file's own columns."""
        return tables.answers_table(self.result)

    @cached_property
    def drift(self) -> pd.DataFrame:
        """The distance from the bare prompt by condition, site, layer and metric, with 95% intervals."""
        return tables.drift_table(self.result)

    @cached_property
    def conditions(self) -> pd.DataFrame:
        """`compare` against the bare prompt."""
        return self.compare()

    @cached_property
    def kinds(self) -> pd.DataFrame | None:
        """The context against the bare prompt for each kind of task, if there are several."""
        return tables.kinds_table(self.result)

    @cached_property
    def probes(self) -> pd.DataFrame | None:
        """The AUROC for a right reply by layer, beside its two baselines, if there are enough right and wrong ones."""
        return tables.probes_table(self.result)

    @cached_property
    def causal(self) -> pd.DataFrame | None:
        """The share of the context's effect that each edit restores, if the study was run with `causal`."""
        return tables.causal_table(self.result)

    def compare(self, against: str = "bare") -> pd.DataFrame:
        """Each condition's accuracy, and the change in accuracy and log-probability from another, with intervals."""
        return tables.conditions_table(self.result, against)

    def plot(self, metric: str = "cosine") -> Figure:
        """Drift by layer for each condition."""
        drift = self.drift[(self.drift.metric == metric) & (self.drift.site == self.result.points[0].site)]
        return plot_curves(drift, "layer", "mean", f"Distance from the bare prompt ({metric})", by="condition")


class ModelList(Struct):
    """models.json: each model's name with its folder."""

    design_sha256: str
    models: dict[str, str]

    def __post_init__(self) -> None:
        if any(Path(folder).name != folder or folder in ("", "..") for folder in self.models.values()):
            raise ValueError("a model's folder is not inside the run")


def model_folders(folder: Path) -> dict[str, Path]:
    return {name: folder / inner for name, inner in read_json(folder / MODELS, ModelList).models.items()}


class Comparison:
    """The same study of several models. Its tables are a `Study`'s with the column `model`; `studies` has each."""

    def __init__(self, folder: Path, studies: Mapping[str, Study] | None = None, probed: bool = True) -> None:
        """`studies` are those that are open already."""
        self.folder, self.report, self.probed = folder, folder / "report.html", probed
        known = studies or {}
        self.studies = {name: known.get(name) or Study(own, probed) for name, own in model_folders(folder).items()}
        if len(graders := {name for study in self.studies.values() for name in study.result.graders}) > 1:
            raise HookscopeError(
                f"The models in {folder} were graded differently, by {listing(sorted(graders))}, so they cannot be "
                f"compared. Give all the same: hookscope report {folder} --grader ..."
            )

    def __repr__(self) -> str:
        return f"<Comparison: {', '.join(self.studies)}>"

    @property
    def findings(self) -> dict[str, str]:
        """Each question with a line for each model, and then whether they agree."""
        return {finding.question: finding.text for finding in self.summary()}

    @cached_property
    def answers(self) -> pd.DataFrame:
        return self._joined({name: study.answers for name, study in self.studies.items()})

    @cached_property
    def drift(self) -> pd.DataFrame:
        """With `depth`: the layer as a share of its model's blocks."""
        drifts = {}
        for name, study in self.studies.items():
            drifts[name] = study.drift.assign(depth=study.drift.layer / study.activations.manifest["model"]["depth"])
        return self._joined(drifts)

    @cached_property
    def conditions(self) -> pd.DataFrame:
        return self.compare()

    @cached_property
    def by_depth(self) -> pd.DataFrame:
        """models.csv: the drift of the main site."""
        site = next(iter(self.studies.values())).result.points[0].site
        columns = ["model", "condition", "layer", "depth", "metric", "mean", "low", "high"]
        return self.drift.loc[self.drift.site == site, columns].reset_index(drop=True)

    def compare(self, against: str = "bare") -> pd.DataFrame:
        return self._joined({name: study.compare(against) for name, study in self.studies.items()})

    def plot(self, condition: str = "context", metric: str = "cosine") -> Figure:
        """One condition's drift by relative depth, for each model."""
        drift = self.by_depth[(self.by_depth.metric == metric) & (self.by_depth.condition == condition)]
        return plot_curves(drift, "depth", "mean", f"Distance from the bare prompt ({metric})", by="model")

    def summary(self) -> list[Compared]:
        return list(self.compared.values())

    @cached_property
    def compared(self) -> dict[str, Compared]:
        return compared_findings({name: study.result for name, study in self.studies.items()}, self.probed)

    @staticmethod
    def _joined(by_model: dict[str, pd.DataFrame]) -> pd.DataFrame:
        parts = {name: table.rename(columns={"model": "task_model"}) for name, table in by_model.items()}
        return pd.concat(parts, names=["model"]).reset_index(0).reset_index(drop=True)


@public
def load_study(folder: str | Path) -> Study | Comparison:
    """Open what `run_study` or `hookscope study` wrote, without the model."""
    folder = Path(folder).expanduser()
    names = names_in(folder)
    if MODELS in names:
        return Comparison(folder)
    if not holds_study(folder):
        load(folder)
        raise HookscopeError(f"{folder} holds states but no study. Open it with hookscope.load, or finish the study.")
    return Study(folder)
