"""A study's questions, each answered from the data."""

import numpy as np

from hookscope.analysis import stats
from hookscope.layers import Key, format_layers
from hookscope.report.tables import Causal, Tables

_TOO_FEW = f"too few tasks for a test: it takes {stats.MIN_CLUSTERS} with different contexts"


def findings(tables: Tables, probe: np.ndarray | None) -> dict[str, str]:
    """The three main questions come first."""
    found = {
        "How much does context change the states?": _how_much(tables),
        "Where does it change them most?": _where(tables),
        "Does the change relate to being right?": _being_right(tables),
        "Is it the context, or would any text do?": _odd_one_out(tables),
        "Does the context help?": _helps(tables),
        "Do the shifts share one direction?": _direction(tables),
        "At which layer does being right become predictable?": _predictable(tables, probe),
    }
    if tables.causal:
        found["How far does context act as one steering vector?"] = _steering(tables, tables.causal)
    return found


def _name(key: Key) -> str:
    return {"resid": f"layer {key[1]}", "final": "the final norm"}.get(key[0], f"{key[0]} at layer {key[1]}")


def _names(points: list[Key], chosen: np.ndarray) -> str:
    layers = [points[n][1] for n in chosen if points[n][0] != "final"]
    parts = [f"layer{'s' * (len(layers) > 1)} {format_layers(layers).replace(',', ', ')}"] * bool(layers)
    return " and ".join(parts + ["the final norm"] * (len(layers) < len(chosen)))


def _value(estimate: stats.Estimate, n: int, form: str = ".3g") -> str:
    interval = f" (95% interval {estimate.low[n]:{form}} to {estimate.high[n]:{form}})"
    return f"{estimate.mean[n]:{form}}" + interval * bool(np.isfinite(estimate.low[n]))


def _p(evidence: stats.Evidence) -> str:
    assert evidence.p is not None
    return "p < 0.001" if evidence.p.min() < 0.001 else f"p = {evidence.p.min():.2g}"


def _peak(tables: Tables, values: np.ndarray) -> int:
    """Among the layers: the final norm rescales the dimensions, so it is no rival to them."""
    return int(values[: max(1, sum(site != "final" for site, _ in tables.points))].argmax())


def _how_much(tables: Tables) -> str:
    context, control = tables.curve("context"), tables.curve("control")
    peak = _peak(tables, context.mean)
    text = (
        f"At its peak the mean cosine distance from the bare prompt is {_value(context, peak)}; "
        f"unrelated text gives {_value(control, peak)} there."
    )
    return text + " There are too few tasks for intervals." * bool(np.isnan(context.low[peak]))


def _where(tables: Tables) -> str:
    raw, standardised = (tables.curve("context", metric).mean for metric in ("cosine", "standardised"))
    if not raw.any():
        return "Nowhere: the states are the same with and without context at every layer held."
    points, layers = tables.points, [layer for site, layer in tables.points if site != "final"]
    text = f"The distance is largest at {_name(points[_peak(tables, raw)])}"
    if len(layers) > 1 and (growth := np.diff(raw[: len(layers)]) / np.diff(layers)).max() > 0:
        text += f" and grows fastest from layer {layers[growth.argmax()]} to {layers[growth.argmax() + 1]}"
    text += f"; with standardised dimensions it is largest at {_name(points[_peak(tables, standardised)])}."
    return text + f" After the final norm it is {raw[-1]:.3g}." * (0 < len(layers) < len(points))


def _being_right(tables: Tables) -> str:
    def sentence(evidence: stats.Evidence, outcome: str) -> str:
        if evidence.p is None:
            return f"On drift and {outcome} there are {_TOO_FEW}."
        rho = evidence.effect[evidence.best]
        figures = f"rank correlation {rho:+.2f} at {_name(tables.points[evidence.best])}, {_p(evidence)}"
        if not len(evidence.significant):
            return f"No evidence that drift goes with {outcome} (strongest {figures})."
        return f"{'More' if rho > 0 else 'Less'} drift goes with {outcome} ({figures})."

    correct, gain = tables.correct["context"], tables.logprob["context"] - tables.logprob["bare"]
    if evidence := tables.against(correct):
        text = sentence(evidence, "a right answer")
    elif np.isfinite(correct).any():
        text = f"No evidence from the answers: with context they are all {'right' if np.nanmax(correct) else 'wrong'}."
    else:
        text = "No answers were graded."
    if evidence := tables.against(gain):
        text += " " + sentence(evidence, "a larger gain in the gold answer's log-probability")
    return text


def _odd_one_out(tables: Tables) -> str:
    odd, shipped = tables.odd, tables.about["shipped_controls"]
    if odd.p is None:
        return f"There are {_TOO_FEW}."
    text = f"No evidence that the context moves the states differently from unrelated text ({_p(odd)})."
    if len(odd.significant):
        text = (
            f"The context stands out at {_names(tables.points, odd.significant)}: it lies further from two "
            f"unrelated texts than they do from each other ({_p(odd)})."
        )
    if shipped:
        text += (
            f" For {shipped} of {len(tables.tasks)} tasks the file had no fitting control, and neutral text stood "
            "in: there the test compares kinds of text, and not relevance."
        )
    return text


def _helps(tables: Tables) -> str:
    parts = []
    graded = {name: values[np.isfinite(values)] for name, values in tables.correct.items()}
    if counts := [f"{name} {values.sum():.0f} of {len(values)}" for name, values in graded.items() if len(values)]:
        parts.append(f"Right answers: {', '.join(counts)}.")
    if cut := sum(bool(row.get("cut_off")) for rows in tables.rows.values() for row in rows):
        parts.append(f"Replies cut off by the token limit: {cut}.")
    context, control = (tables.average(tables.logprob[c] - tables.logprob["bare"]) for c in ("context", "control"))
    if context and control:
        parts.append(
            f"The gold answer's log-probability changes by {_value(context, 0, '+.2f')} with the context, "
            f"and by {_value(control, 0, '+.2f')} with unrelated text."
        )
    return " ".join(parts) or "No task has an answer to compare with."


def _direction(tables: Tables) -> str:
    peak = _peak(tables, tables.curve("context").mean)
    context, control = (tables.shared[name][peak] for name in ("context", "control"))
    if np.isnan(context):
        return "There are too few tasks: it takes two with different contexts."
    return (
        f"At {_name(tables.points[peak])} two tasks' shifts have a mean cosine of {context:.2f}, where 1 is a single "
        f"direction and 0 is none; for unrelated text it is {control:.2f}."
    )


def _predictable(tables: Tables, scores: np.ndarray | None) -> str:
    if scores is None:
        return "There are too few graded answers for a probe: it takes 5 right and 5 wrong, with different contexts."
    best, bar = scores[:, 0].argmax(), scores[:, 1:].max()
    figures = (
        f"balanced accuracy {scores[best, 0]:.2f} at {_name(tables.points[best])}; "
        f"shuffled labels reach {bar:.2f} at their best"
    )
    if scores[best, 0] <= bar:
        return f"No evidence that a linear probe on the with-context state predicts it ({figures})."
    first = tables.points[(scores[:, 0] > bar).argmax()]
    return f"A linear probe on the with-context state first beats every shuffle at {_name(first)} ({figures})."


def _steering(tables: Tables, causal: Causal) -> str:
    own, mean, control, noise = causal.restored["kl"]
    if not np.isfinite(mean.mean).all():
        return "The context does not change the next token, so there is nothing to restore."
    best = int(mean.mean.argmax())
    if mean.mean[best] < 0.005:
        text = "Not at all: other tasks' mean shift restores none of the context's effect on the next token."
    else:
        text = (
            f"Other tasks' mean shift does best at layer {causal.layers[best]}. It restores "
            f"{_value(mean, best, '.0%')} of the context's effect on the next token, where the task's own state, "
            f"the most that an edit can do, restores {own.mean[best]:.0%}. The mean shift of unrelated text restores "
            f"{control.mean[best]:.0%} and a random direction {noise.mean[best]:.0%}."
        )
        evidence = stats.paired(causal.kl[..., 1] - causal.kl[..., 2], causal.clusters, tables.seed)
        better = [causal.layers[n] for n in evidence.significant if evidence.effect[n] > 0 and mean.mean[n] > 0]
        if evidence.p is None:
            text += f" To tell the two mean shifts apart there are {_TOO_FEW}."
        elif better:
            text += f" The context's shift beats the unrelated one at layers {format_layers(better)}."
        else:
            text += " No evidence that the context's shift does better than the unrelated one."
    gain = tables.average(tables.logprob["context"] - tables.logprob["bare"])
    if "logprob" in causal.restored and gain:
        if gain.low[0] <= 0 <= gain.high[0]:
            return text + " The context hardly moves the gold answer's log-probability, so shares of that mean little."
        own, mean = causal.restored["logprob"][:2]
        text += (
            f" Of the change in the gold answer's log-probability, at layer {causal.layers[best]} the mean shift "
            f"restores {mean.mean[best]:.0%} and the own state {own.mean[best]:.0%}."
        )
    return text
