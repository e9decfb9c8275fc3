"""Variable-length sequences for JAX, held as values plus offsets."""

from jaxseq._core.ragged import Ragged
from jaxseq._core.validity import check, is_valid
from jaxseq._data.arrow import from_arrow, to_arrow
from jaxseq._data.awkward import from_awkward, to_awkward
from jaxseq._data.batching import Batch, batches
from jaxseq._data.lists import from_list, to_list
from jaxseq._data.torch import from_torch, to_torch
from jaxseq._dense.box import crop, paste
from jaxseq._dense.spread import gather, spread
from jaxseq._dense.strided import as_strided, strided_copy
from jaxseq._nn.attention import attention
from jaxseq._nn.convolution import conv1d
from jaxseq._nn.crf import crf_log_likelihood, viterbi
from jaxseq._nn.ctc import ctc_align, ctc_loss
from jaxseq._nn.ctc_decode import ctc_decode
from jaxseq._nn.decoded import Decoded
from jaxseq._nn.edit_distance import edit_distance
from jaxseq._nn.embedding import embedding_bag
from jaxseq._nn.knn import knn
from jaxseq._nn.products import gram, matmul
from jaxseq._nn.unique_ids import unique_ids
from jaxseq._nn.update_rows import update_rows
from jaxseq._recurrent.cells import gru_cell, lstm_cell
from jaxseq._recurrent.layers import gru, lstm, rnn
from jaxseq._recurrent.params import GRUParams, LSTMParams, rnn_from_torch
from jaxseq._recurrent.scan import scan
from jaxseq._sequence.allclose import allclose
from jaxseq._sequence.argmax import argmax, argmin
from jaxseq._sequence.broadcast import broadcast
from jaxseq._sequence.cartesian import cartesian
from jaxseq._sequence.concatenate import concatenate
from jaxseq._sequence.cumulative import associative_scan, cumsum
from jaxseq._sequence.grouping import from_lengths, from_segment_ids, group_by
from jaxseq._sequence.levels import flatten, split
from jaxseq._sequence.map import map
from jaxseq._sequence.padding import from_mask, from_padded, sequence_mask, to_padded
from jaxseq._sequence.pool import all, any, first, last, max, mean, min, pool, prod, sum
from jaxseq._sequence.positions import scatter_add, take_along
from jaxseq._sequence.quantile import median, quantile
from jaxseq._sequence.rearrange import filter, reshape, reverse, shift, slice
from jaxseq._sequence.resize import resize
from jaxseq._sequence.searchsorted import searchsorted
from jaxseq._sequence.softmax import log_softmax, logsumexp, softmax
from jaxseq._sequence.sort import argsort, sort
from jaxseq._sequence.take import repeat, take
from jaxseq._sequence.top_k import TopK, kth_value, top_k
from jaxseq._sequence.unique import unique
from jaxseq._sequence.update_slice import update_slice
from jaxseq._sequence.variance import std, var
from jaxseq._sequence.where import where
from jaxseq._sequence.windows import windows

__version__ = "0.2.0"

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
