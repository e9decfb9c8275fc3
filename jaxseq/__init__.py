"""Variable-length sequences for JAX, held as values plus offsets."""

from jaxseq import _methods, _pickles
from jaxseq._base.tracing.transforms import profiled as _profiled
from jaxseq._core.ragged import Ragged
from jaxseq._core.results import Decoded, TopK
from jaxseq._core.validity import check, is_valid
from jaxseq._data.arrow import from_arrow, to_arrow
from jaxseq._data.awkward import from_awkward, to_awkward
from jaxseq._data.batching import batches
from jaxseq._data.lists import from_list, to_list
from jaxseq._data.stream import Batch
from jaxseq._data.torch import from_torch, to_torch
from jaxseq._ops.alignment.crf import crf_log_likelihood, viterbi
from jaxseq._ops.alignment.ctc import ctc_align, ctc_loss
from jaxseq._ops.alignment.ctc_decode import ctc_decode
from jaxseq._ops.alignment.edit_distance import edit_distance
from jaxseq._ops.attention.attention import attention
from jaxseq._ops.attention.knn import knn
from jaxseq._ops.attention.linear_attention import linear_attention
from jaxseq._ops.attention.products import gram, matmul
from jaxseq._ops.dense.box import crop, paste
from jaxseq._ops.dense.spread import gather, spread
from jaxseq._ops.dense.strided import as_strided, strided_copy
from jaxseq._ops.embedding.embedding_bag import embedding_bag
from jaxseq._ops.embedding.unique_ids import unique_ids
from jaxseq._ops.embedding.update_rows import update_rows
from jaxseq._ops.recurrent.cells import gru_cell, lstm_cell
from jaxseq._ops.recurrent.layers import gru, lstm, rnn
from jaxseq._ops.recurrent.params import GRUParams, LSTMParams, rnn_from_torch
from jaxseq._ops.recurrent.scan import scan
from jaxseq._ops.sequence.allclose import allclose
from jaxseq._ops.sequence.argmax import argmax, argmin
from jaxseq._ops.sequence.cartesian import cartesian
from jaxseq._ops.sequence.concatenate import concatenate
from jaxseq._ops.sequence.convolution import conv1d, conv2d, conv_transpose1d
from jaxseq._ops.sequence.cumulative import associative_scan, cumsum
from jaxseq._ops.sequence.elementwise import broadcast, map, where
from jaxseq._ops.sequence.grouping import from_lengths, from_segment_ids, group_by
from jaxseq._ops.sequence.levels import flatten, split
from jaxseq._ops.sequence.pad import pad
from jaxseq._ops.sequence.padding import from_mask, from_padded, sequence_mask, to_padded
from jaxseq._ops.sequence.pool import all, any, first, last, max, mean, min, pool, prod, sum
from jaxseq._ops.sequence.positions import scatter_add, take_along
from jaxseq._ops.sequence.quantile import median, quantile
from jaxseq._ops.sequence.rearrange import filter, reshape, reverse, shift, slice
from jaxseq._ops.sequence.repeat import repeat
from jaxseq._ops.sequence.resize import resize
from jaxseq._ops.sequence.searchsorted import searchsorted
from jaxseq._ops.sequence.softmax import log_softmax, logsumexp, softmax
from jaxseq._ops.sequence.sort import argsort, sort
from jaxseq._ops.sequence.take import take
from jaxseq._ops.sequence.top_k import kth_value, top_k
from jaxseq._ops.sequence.unique import unique
from jaxseq._ops.sequence.update_slice import update_slice
from jaxseq._ops.sequence.variance import std, var
from jaxseq._ops.sequence.windows import windows

__version__ = "0.4.0"

__all__ = [
    "Batch",
    "Decoded",
    "GRUParams",
    "LSTMParams",
    "Ragged",
    "TopK",
    "all",
    "allclose",
    "any",
    "argmax",
    "argmin",
    "argsort",
    "as_strided",
    "associative_scan",
    "attention",
    "batches",
    "broadcast",
    "cartesian",
    "check",
    "concatenate",
    "conv1d",
    "conv2d",
    "conv_transpose1d",
    "crf_log_likelihood",
    "crop",
    "ctc_align",
    "ctc_decode",
    "ctc_loss",
    "cumsum",
    "edit_distance",
    "embedding_bag",
    "filter",
    "first",
    "flatten",
    "from_arrow",
    "from_awkward",
    "from_lengths",
    "from_list",
    "from_mask",
    "from_padded",
    "from_segment_ids",
    "from_torch",
    "gather",
    "gram",
    "group_by",
    "gru",
    "gru_cell",
    "is_valid",
    "knn",
    "kth_value",
    "last",
    "linear_attention",
    "log_softmax",
    "logsumexp",
    "lstm",
    "lstm_cell",
    "map",
    "matmul",
    "max",
    "mean",
    "median",
    "min",
    "pad",
    "paste",
    "pool",
    "prod",
    "quantile",
    "repeat",
    "reshape",
    "resize",
    "reverse",
    "rnn",
    "rnn_from_torch",
    "scan",
    "scatter_add",
    "searchsorted",
    "sequence_mask",
    "shift",
    "slice",
    "softmax",
    "sort",
    "split",
    "spread",
    "std",
    "strided_copy",
    "sum",
    "take",
    "take_along",
    "to_arrow",
    "to_awkward",
    "to_list",
    "to_padded",
    "to_torch",
    "top_k",
    "unique",
    "unique_ids",
    "update_rows",
    "update_slice",
    "var",
    "viterbi",
    "where",
    "windows",
]


def _publish(name: str) -> None:
    """Gives an object its public name: in profiles, and in pickles, which then outlive moves."""
    value = globals()[name]
    if not isinstance(value, type):
        value = globals()[name] = _profiled(name)(value)
    value.__module__ = __name__


for _name in __all__:
    _publish(_name)
_methods.attach(__all__)
_pickles.register()
