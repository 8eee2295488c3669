"""How well a linear probe ranks the rows of one class above those of another, on groups that it has not seen."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from scipy.stats import rankdata

from hookscope.analysis import power
from hookscope.analysis.significance import Evidence, in_errors
from hookscope.analysis.stats import by_cluster
from hookscope.analysis.validation import CrossValidation

GUESSING = 0.5
_SHUFFLES = 199


def probe_evidence(
    layers: Iterable[np.ndarray], labels: np.ndarray, groups: np.ndarray, kinds: np.ndarray, seed: int = 0
) -> Evidence:
    """The AUROC less that of guessing, for each of `layers`, [rows, width]. `labels` are 0 and 1.

    The probe is a ridge regression, which fits all shuffles of the labels at little more than the cost of one. A row
    is ranked only against those of its kind and its fold, since another fold's probe has another scale.

    Its power names no number of tasks. A small study has few such pairs, and a probe learns from more tasks, so its
    error says little about a larger study's.
    """
    validation = CrossValidation(labels, groups, _SHUFFLES, seed, kinds, numeric=True)
    strata = [test[kinds[test] == kind] for _, test in validation.folds for kind in np.unique(kinds[test])]
    mixed, found, blank = [rows for rows in strata if np.ptp(labels[rows])], [], []
    for scores in map(validation.predictions, layers):
        found.append(auroc(scores, validation.targets > 0, strata, groups))
        blank.append(not any(np.ptp(scores[rows, 0]) for rows in mixed))
    values, errors = np.stack(found, -1)  # each [1 + shuffles, layers]
    effects, small = values - GUESSING, np.full(len(found), power.SMALL_AUROC)
    evidence = Evidence.against_chance(effects[0], errors[0], in_errors(effects[1:], errors[1:]), groups, small, 0)
    powers = evidence.power and [replace(one, needed=None) for one in evidence.power]
    return replace(evidence, power=powers, blank=np.array(blank))


def auroc(scores: np.ndarray, labels: np.ndarray, strata: list[np.ndarray], groups: np.ndarray) -> np.ndarray:
    """The value and its standard error, [2, columns], from [rows, columns]. Only pairs within a stratum count.

    The error is DeLong's, over whole groups. It is never less than one row's share, or perfect order would be certain.
    """
    in_order, pairs = np.zeros((2, *scores.shape))  # of each row with the other class
    for rows in strata:
        own, positive = scores[rows], labels[rows]
        in_class = [rankdata(np.where(members, own, np.inf), axis=0) for members in (positive, ~positive)]
        others_below = rankdata(own, axis=0) - np.where(positive, *in_class)
        pairs[rows] = np.where(positive, (~positive).sum(0), positive.sum(0))
        in_order[rows] = np.where(positive, others_below, pairs[rows] - others_below)
    count = pairs.sum(0) / 2
    value = np.where(count, in_order.sum(0) / 2 / count.clip(1), GUESSING)
    variance = (by_cluster(in_order - value * pairs, groups) ** 2).sum(0) / count.clip(1) ** 2
    all_tied = (in_order == pairs / 2).all(0)  # as where no state varies; that is as certain as a guess
    variance = np.where(all_tied, len(scores) / (12 * (labels.sum(0) * (~labels).sum(0)).clip(1)), variance)
    return np.stack([value, np.sqrt(variance + 1 / len(scores) ** 2)])
