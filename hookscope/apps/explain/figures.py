"""The figure of an attribution."""

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from hookscope.analysis.plots import NotebookFigure, literal
from hookscope.apps.explain.source_scores import SourceScores


def plot_attribution(found: SourceScores, shown: list[int]) -> Figure:
    heights = [1 + 0.25 * len(shown), *([2.6] if found.layered else [])]
    figure = NotebookFigure(figsize=(8, sum(heights)), layout="constrained")
    panels = figure.subfigures(len(heights), height_ratios=heights, squeeze=False)[:, 0]

    bars = panels[0].subplots()
    colors = ["#0072b2" if found.measured[source] else "#9cc3e0" for source in shown]
    bars.barh(range(len(shown)), found.scores[shown], color=colors)
    bars.set_yticks(range(len(shown)), [literal(f"[{source}] {found.sources[source]}") for source in shown], size=8)
    bars.set_xlabel("Nats lost without the source" + ("" if found.measured[shown].all() else " (pale: estimated)"))
    bars.invert_yaxis()
    panels[0].suptitle(literal(f"Answer: {found.answer}", 90), size=10)

    if found.layered:
        curves = panels[1].subplots()
        for source in found.layered:
            style = {"color": "0.5", "linestyle": ":"} if source == found.control else {}
            label = f"[{source}], a control" if source == found.control else f"[{source}]"
            curves.plot(found.by_layer[source], marker="o", markersize=3, label=label, **style)
        curves.set(xlabel="Hidden from this block on: a source is read where its line falls", ylabel="Nats lost")
        curves.xaxis.set_major_locator(MaxNLocator(integer=True))
        curves.legend(frameon=False)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    return figure
