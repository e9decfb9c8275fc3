"""CTC beside torch and optax, and the CRF beside a padded scan."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch

import jaxseq as js
from benchmarks.baselines import obvious_padded, padded_crf
from benchmarks.measure import compiled
from benchmarks.samples import normal
from benchmarks.workload import SHAPES, Case, Data, listed, tensor, workload


def ctc(shape, proportional):
    data, rng = Data(shape, 32, 300, 32), np.random.default_rng(0)
    counts = data.lengths // 5 if proportional else np.minimum(data.lengths // 2, 60)
    labels = js.from_lengths(rng.integers(1, 32, counts.sum()), counts)
    x, targets, most = tensor(data.values, True), tensor(labels.values).long(), int(counts.max())
    padded = torch.nn.utils.rnn.pad_sequence(x.split(data.lengths.tolist())).detach()

    def in_torch():
        """The padding is not timed."""
        logs, sizes = padded.requires_grad_().log_softmax(2), (data.lengths, counts)
        loss = torch.nn.functional.ctc_loss(logs, targets, *map(tensor, sizes), reduction="sum")
        return loss[None], torch.autograd.grad(loss, padded)

    def ours(r, labels):
        return js.ctc_loss(r, labels, max_labels=most)

    def in_optax(r, labels):
        (logits, frames), (ids, real) = (
            obvious_padded(r, data.longest),
            obvious_padded(labels, most),
        )
        return optax.ctc_loss(logits, 1.0 - frames, ids, 1.0 - real)

    return Case((data.r, labels), training(ours), training(in_optax), {"torch ctc_loss": in_torch})


def training(losses):
    def run(r, targets, *weights):
        def loss(free):
            return losses(r.with_values(free[0]), targets, *free[1:]).sum()

        value, grads = jax.value_and_grad(loss)((r.values, *weights))
        return value[None], grads

    return run


@workload("CRF gradient B=256 mean 25 V=17", must=1.0, shapes=SHAPES[:2])
def crf(shape):
    fn, (batch, mean, count) = listed("crf_log_likelihood")
    data = Data(shape, batch, mean, count)
    tags = data.r.with_values(np.random.default_rng(0).integers(0, count, len(data.values)))
    args = data.r, tags, jnp.asarray(normal(count, count))

    def padded(r, tags, moves):
        return padded_crf(
            *obvious_padded(r, data.longest), obvious_padded(tags, data.longest)[0], moves
        )

    plain = training(padded), *args
    peers = {"a padded scan": compiled(*plain)[0]}
    return Case(args, training(fn), None, peers, plain_programs=[plain])


for name, proportional in [("up to 60 labels", False), ("a label for 5 frames", True)]:
    title = f"CTC gradient B=32 mean 300 V=32, {name}"
    workload(title, must=0.8, shapes=SHAPES[:2], proportional=proportional)(ctc)
