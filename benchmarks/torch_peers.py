"""The workloads in PyTorch, with torch-levenberg-marquardt for LM."""

from functools import partial
from itertools import islice, pairwise

import numpy as np
import torch
import torch_levenberg_marquardt as tlm
from torch import nn


class Snake(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.amplitude = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return x + self.amplitude * torch.sin(x) ** 2


def prepare_adam(workload, X, y):
    def fit():
        network = build_network(workload)
        inputs, targets = make_tensors(workload, X, y)
        optimizer = torch.optim.Adam(network.parameters(), workload.learning_rate, fused=True)
        for _ in range(workload.iterations):
            for indexes in torch.randperm(workload.row_count).split(workload.batch_size):
                optimizer.zero_grad()
                nn.functional.mse_loss(network(inputs[indexes]), targets[indexes]).backward()
                optimizer.step()
        return partial(_predict, workload, network)

    return fit


def generate_lm_steps(workload, X, y):
    """Yield the prediction function after each Levenberg-Marquardt step, indefinitely."""
    network = build_network(workload)
    data = make_tensors(workload, X, y)
    loss = tlm.loss.CrossEntropyLoss() if workload.class_count else tlm.loss.MSELoss()
    trainer = tlm.training.LevenbergMarquardtModule(network, loss, learning_rate=1.0, solve_method="cholesky")
    while True:
        trainer.training_step(*data)
        yield partial(_predict, workload, network)


def prepare_lm(workload, X, y):
    return lambda: next(islice(generate_lm_steps(workload, X, y), workload.iterations - 1, None))


def build_network(workload):
    torch.manual_seed(workload.seed)
    activations = {"relu": nn.ReLU, "tanh": nn.Tanh}
    layers = []
    for input_width, width in pairwise(workload.widths):
        layers += [
            nn.Linear(input_width, width),
            Snake(width) if workload.activation == "snake" else activations[workload.activation](),
        ]
    return nn.Sequential(*layers[:-1]).to(getattr(torch, workload.dtype))


def make_tensors(workload, X, y):
    return torch.tensor(np.asarray(X)), torch.tensor(y if workload.class_count else y.reshape(len(y), -1))


@torch.no_grad()
def _predict(workload, network, X):
    output = network(torch.tensor(np.asarray(X)))
    return (output.softmax(dim=1) if workload.class_count else output).numpy()
