"""References for alignment and decoding, on one sequence in float64: all paths, or plain loops."""

import itertools

import numpy as np


def log_softmax(x):
    return x - np.logaddexp.reduce(np.float64(x), 1, keepdims=True)


def collapsed(path, blank):
    return tuple(label for label, _ in itertools.groupby(path) if label != blank)


def ctc_paths(logits, blank=0):
    """For each labelling, the score of each of its paths."""
    logs, found = log_softmax(logits), {}
    for path in itertools.product(range(logs.shape[1]), repeat=len(logs)):
        found.setdefault(collapsed(path, blank), {})[path] = logs[range(len(logs)), path].sum()
    return found


def ctc_score(logits, labels, combine=np.logaddexp):
    """By the textbook's recursion, with the blank 0."""
    states = [0, *itertools.chain(*((label, 0) for label in labels))]
    alpha = [0.0, *[-np.inf] * (len(states) - 1)]
    for logs in log_softmax(logits):
        reach = [2 if s > 1 and x != states[s - 2] else 1 for s, x in enumerate(states)]
        alpha = [
            combine.reduce(alpha[max(s - reach[s], 0) : s + 1]) + logs[label]
            for s, label in enumerate(states)
        ]
    return combine.reduce(alpha[-2:])


def prefix_search(logits, width, blank=0):
    """The best labelling and its score, with a dict of whole prefixes."""
    beam = {(): (0.0, -np.inf)}
    for logs in log_softmax(logits):
        new = {}
        for (prefix, (quiet, loud)), label in itertools.product(beam.items(), range(len(logs))):
            either, same = np.logaddexp(quiet, loud), prefix[-1:] == (label,)
            if label == blank:
                parts = [(prefix, 0, either)]
            else:
                parts = [((*prefix, label), 1, quiet if same else either)]
                parts += [(prefix, 1, loud)] * same
            for key, side, score in parts:
                scores = new.setdefault(key, [-np.inf, -np.inf])
                scores[side] = np.logaddexp(scores[side], score + logs[label])
        beam = dict(sorted(new.items(), key=lambda item: -np.logaddexp(*item[1]))[:width])
    prefix, scores = next(iter(beam.items()))
    return list(prefix), np.logaddexp(*scores)


def path_score(emissions, tags, moves, start=None, end=None):
    tags = list(tags)
    score = np.float64(emissions)[range(len(tags)), tags].sum()
    score += np.float64(moves)[tags[:-1], tags[1:]].sum()
    return score + (start[tags[0]] + end[tags[-1]] if tags and start is not None else 0)


def crf_total(emissions, moves, combine=np.logaddexp):
    if not len(emissions):
        return 0.0
    alpha = np.float64(emissions[0])
    for scores in emissions[1:]:
        alpha = combine.reduce(alpha[:, None] + moves, 0) + scores
    return combine.reduce(alpha)


def levenshtein(a, b):
    row = list(range(len(b) + 1))
    for i, x in enumerate(a, 1):
        above, row = row, [i]
        for j, y in enumerate(b):
            row.append(min(above[j] + (x != y), above[j + 1] + 1, row[j] + 1))
    return row[-1]
