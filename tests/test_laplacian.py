"""Proposition 1 on seeded random batches, from loosely to tightly matched captions."""

import math

import pytest
import torch
from torch.nn.functional import normalize
from torch.testing import assert_close

from clipartt_nb.methods.clipartt import clipartt_loss, soft_targets
from clipartt_nb.theory.laplacian import (
    bipartite_energy,
    hypothesis_share,
    laplacian_approximation,
    loss_terms,
    printed_form,
)


def random_batch(seed, mismatch):
    """Features crowded together, as CLIP's are, so that Q is not the identity."""
    generator = torch.Generator().manual_seed(seed)
    offsets = torch.randn(2, 2 + seed, 32, generator=generator, dtype=torch.float64)
    images = normalize(1 + 0.1 * offsets[0])
    captions = normalize(1 + 0.1 * (offsets[0] + mismatch * offsets[1]))
    return images, captions, soft_targets(images, captions)


def test_hand_worked_values():
    images, captions, targets = torch.eye(2), torch.eye(2).flip(0), torch.eye(2)
    assert bipartite_energy(images, captions, targets) == 4  # two edges of squared length 2
    assert hypothesis_share(images, captions) == 0
    assert laplacian_approximation(images, images, targets) == 0
    assert printed_form(images, images, targets) == pytest.approx(100)


@pytest.mark.parametrize("temperature", [0.001, 0.01, 1])
def test_the_two_terms_are_the_loss(temperature):
    for seed in range(20):
        images, captions, targets = random_batch(seed, mismatch=3)
        loss = clipartt_loss(images, captions, scale=1 / temperature)
        terms = loss_terms(images, captions, targets, temperature)
        assert_close(sum(terms), loss, atol=1e-10, rtol=0)


def error(images, captions, targets, temperature):
    loss = clipartt_loss(images, captions, scale=1 / temperature)
    return loss - laplacian_approximation(images, captions, targets, temperature)


@pytest.mark.parametrize("temperature", [0.001, 0.01, 1])
def test_under_the_hypothesis_the_error_is_at_most_log_b(temperature):
    for seed in range(20):
        images, captions, targets = random_batch(seed, mismatch=0.1)
        assert hypothesis_share(images, captions) == 1
        assert -1e-10 <= error(images, captions, targets, temperature) <= math.log(len(images))


def test_without_the_hypothesis_the_bound_fails():
    images, captions, targets = random_batch(20, mismatch=5)
    assert hypothesis_share(images, captions) < 1
    assert error(images, captions, targets, 0.001) > math.log(len(images))
