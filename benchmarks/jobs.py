"""The cases of a run, grouped as the manual shows them, and their means."""

import re
import statistics

# By family, each job's title and a pattern for the names of its workloads.
JOBS = {
    "Training steps": {
        "a transformer encoder on sentences": r"step, a transformer",
        "a causal transformer on documents": r"step, a causal",
        "a GRU": r"step, a GRU",
        "a vocoder's dilated convolutions": r"step, a vocoder",
        "2-D subsampling and a transformer": r"step, 2-D",
        "a gated linear attention layer": r"step, a gated",
        "a graph network": r"step, a GIN",
    },
    "Steps with no padding to save": {
        "a transformer on equal lengths": r"equal lengths in",
        "a GRU on rollouts of a fixed length": r"rollouts",
    },
    "Pooling": {
        "`sum` of wide rows": r"sum (bf16 )?\[",
        "`sum` of narrow rows": r"sum of narrow",
        "`sum` of short sequences": r"sum of short",
        "`sum` of a product": r"sum of squares",
        "`mean` at a model's size": r"mean of",
        "`max` of wide rows": r"max \[",
        "gradients of `sum` and `max`": r"(sum|max) gradient",
        "`sum` of scalars": r"sum \S+ scalars",
        "`softmax`": r"softmax,",
        "`softmax`, with gradient": r"softmax gradient",
        "`cumsum`": r"cumsum",
    },
    "Ordering": {
        "`top_k` of each sequence": r"ragged top",
        "`top_k` of dense rows": r"top-",
        "`sort`": r"sort",
    },
    "Copies": {
        "`gather`, `reverse`": r"gather|reverse",
        "`spread`": r"spread",
        "`strided_copy`": r"strided_copy",
        "`to_padded`": r"to_padded",
    },
    "Recurrent layers": {
        "GRU, LSTM": r"(GRU|LSTM) B",
        "GRU, LSTM, with gradient": r"(GRU|LSTM) gradient",
    },
    "Attention": {
        "`attention` on sentences": r"attention( gradient)?, sentences",
        "`attention` on passages": r"attention( gradient)?, passages",
        "`attention` on documents": r"attention( gradient)?, (causal|long)",
        "decoding from a full cache": r"decoding.*98%",
        "decoding from a sparsely filled cache": r"decoding.* 6%",
        "`linear_attention` with the delta rule": r"gated delta",
        "compiling 8 attention layers": r"compiling",
    },
    "Embedding tables": {
        "`embedding_bag`": r"embedding bag,",
        "`embedding_bag`, with gradient": r"embedding bag gradient",
        "an Adam or Adagrad step on 2M rows": r"table step",
    },
    "Alignment": {"CTC loss, with gradient": r"CTC", "CRF, with gradient": r"CRF"},
    "Convolution": {
        "`conv1d`": r"conv1d, K=",
        "`conv1d`, with gradient": r"conv1d gradient",
        "wav2vec2's strided `conv1d` layers": r"conv1d, wav2vec2",
        "depthwise `conv1d`": r"conv1d, depth",
        "`conv2d`": r"conv2d",
        "`conv_transpose1d`": r"conv_transpose1d",
    },
    "Graphs and products": {
        "message passing": r"message passing|GIN",
        "`knn`": r"knn",
        "`matmul`, `gram`": r"matmul|gram",
    },
    "Whole models": {
        "MiniLM embeddings": r"MiniLM",
        "SmolLM2, prompts of unequal lengths": r"SmolLM2.* to ",
        "SmolLM2, prompts of equal lengths": r"SmolLM2, \d+ prompts of \d+ tokens",
    },
}
# These peers are plain JAX, so they count as that too.
JAX_PEERS = {
    *("segment_sum", "dense lax conv", "a dense mask"),
    *("a padded scan", "a padded cache in place", "padded JAX"),
    *("4 buckets", "8 buckets", "packed rows", "padded chunks"),
    *("a dense batch", "a scan that resets"),
}


def has_peer(case):
    """False where jaxseq is compared with itself."""
    return not case["peer"].startswith("itself")


def with_peer(cases):
    return list(filter(has_peer, cases))


def by_job(cases, family=None):
    """The cases that have a peer, of one family or of all."""
    jobs = JOBS[family] if family else {k: v for jobs in JOBS.values() for k, v in jobs.items()}
    groups = {
        title: [case for case in with_peer(cases) if re.match(pattern, case["name"])]
        for title, pattern in jobs.items()
    }
    return {title: group for title, group in groups.items() if group}


def by_family(cases):
    groups = {
        family: [case for group in by_job(cases, family).values() for case in group]
        for family in JOBS
    }
    return {family: group for family, group in groups.items() if group}


def ratios(cases, other="peer"):
    """jaxseq's time over another contender's, in each case that has it."""

    def contender(case):
        is_peer = other == "peer" or (other == "obvious" and case["peer"] in JAX_PEERS)
        return case["ms"].get(case["peer"] if is_peer else other)

    return [case["ms"]["jaxseq"] / ms for case in cases if (ms := contender(case))]


def compile_times(cases):
    """The seconds of jaxseq and of plain JAX, in each case that has both."""
    return [(c["compile_s"], c["plain_compile_s"]) for c in cases if c["plain_compile_s"]]


def compile_ratios(cases):
    return [ours / plain for ours, plain in compile_times(cases)]


def mean(ratios):
    return statistics.geometric_mean(ratios) if ratios else None
