"""Data-parallel gradient descent on made-up data."""

import numpy as np
from mpi4py import MPI

import rankguard

comm = MPI.COMM_WORLD
generator = np.random.default_rng(0)  # the same data on every rank
features = generator.normal(size=(5000, 20))
labels = features @ generator.normal(size=20) + generator.normal(scale=0.3, size=5000) > 0
x, y, x_test, y_test = features[:4000], labels[:4000], features[4000:], labels[4000:]

coefficients = np.zeros(20)
for _epoch in range(5):
    for inputs, targets, weights in rankguard.batches(rankguard.shard((x, y), batch_size=32)):
        errors = 1 / (1 + np.exp(-inputs @ coefficients)) - targets
        gradient = inputs.T @ (errors * weights)  # padding has weight 0
        comm.Allreduce(MPI.IN_PLACE, gradient)
        coefficients -= 0.5 * gradient / (32 * comm.size)

if comm.rank == 0:
    print(f"held-out accuracy: {np.mean((x_test @ coefficients > 0) == y_test):.3f}")
