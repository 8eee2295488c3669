"""The finding of `--causal`: how much of the context's effect one vector brings back."""

from dataclasses import replace

import numpy as np

from hookscope.apps.study.curves import layers_of, point_of
from hookscope.apps.study.findings.finding import TOO_FEW, Sentences, Viewpoint, answering, could_miss
from hookscope.apps.study.result import CausalResult, Result


@answering("How far does context act as one steering vector?")
def steers(result: Result, causal: CausalResult, view: Viewpoint) -> Sentences:
    curves = causal.restored["kl"]
    if not np.isfinite(curves["context mean"].estimate.mean).all():
        return ["The context does not change the next token, so there is nothing to restore."]
    best = curves["context mean"].peak
    view = replace(view, depth=view.depth_of_edits)
    compared: Sentences = [
        *view.at_equal_depth(curves["context mean"], "the share that it restores"),
        view.read(curves["context mean"], best),
    ]
    if best.value < 0.005:
        none = "Not at all: other tasks' mean shift restores none of the context's effect on the next token."
        return [none, *compared]
    own, control, noise = (curves[edit].at(best.point) for edit in ("own", "control mean", "random"))
    sentences: Sentences = [
        f"Other tasks' mean shift restores up to {best} of the context's effect on the next token, at "
        f"{point_of(best).in_full}.",
        f"There it restores {best.in_full}, the task's own state {own}, the mean shift of unrelated text {control} and "
        f"a random direction {noise}.",
        *compared,
    ]
    better = [one for one in causal.advantage.above if curves["context mean"].at(one.point).value > 0]
    if causal.advantage.p is None:
        sentences.append(f"To tell the two mean shifts apart there are {TOO_FEW}.")
    elif better:
        sentences.append(f"The context's shift beats the unrelated one at {layers_of(better)}.")
    else:
        sentences.append("No evidence that the context's shift does better than the unrelated one.")
        sentences += could_miss(causal.advantage.at(best.point), f"a lead at {best.point}", " nats of KL divergence")
    if "logprob" in causal.restored and (gain := result.replies.change("context").logprob_change):
        own, mean = (causal.restored["logprob"][edit].at(best.point) for edit in ("own", "context mean"))
        sentences.append(
            f"Of the change in the expected answer's log-probability, at {best.point} the mean shift restores {mean} "
            f"and the own state {own}."
            if gain.side
            else "The expected answer's log-probability does not clearly change, so shares of that mean little."
        )
    return sentences
