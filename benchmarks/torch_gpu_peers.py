"""The workloads in PyTorch on a GPU. Each fit uploads the data once, and ends when the GPU has finished."""

from functools import partial

import torch
import torch_levenberg_marquardt as tlm
from torch import nn
from torch.func import functional_call, grad, vmap
from torch_peers import build_network, make_tensors

JACOBIAN_CHUNK_ROWS = 1 << 16


def wrap_training(train):
    def prepare(workload, X, y):
        def fit():
            network = build_network(workload).cuda()
            train(workload, network, *(tensor.cuda() for tensor in make_tensors(workload, X, y)))
            torch.cuda.synchronize()
            return partial(_predict, network)

        return fit

    return prepare


@wrap_training
def prepare_eager_adam(workload, network, X, y):
    optimizer = torch.optim.Adam(network.parameters(), workload.learning_rate, fused=True)
    for indexes in _generate_batches(workload):
        _run_adam_step(network, optimizer, X[indexes], y[indexes])


@wrap_training
def prepare_captured_adam(workload, network, X, y):
    """Capture the step as one CUDA graph. The row count must be a multiple of the batch size."""
    optimizer = torch.optim.Adam(network.parameters(), workload.learning_rate, fused=True, capturable=True)
    batches = _generate_batches(workload)
    graph = torch.cuda.CUDAGraph()
    stream = torch.cuda.Stream()
    indexes = next(batches).clone()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):  # the first step allocates the optimizer's state
        _run_adam_step(network, optimizer, X[indexes], y[indexes])
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        _run_adam_step(network, optimizer, X[indexes], y[indexes])
    for batch in batches:
        indexes.copy_(batch)
        graph.replay()


def _generate_batches(workload):
    for _ in range(workload.iterations):
        yield from torch.randperm(workload.row_count, device="cuda").split(workload.batch_size)


def _run_adam_step(network, optimizer, X, y):
    optimizer.zero_grad()
    nn.functional.mse_loss(network(X), y).backward()
    optimizer.step()


@wrap_training
def prepare_packaged_lm(workload, network, X, y):
    trainer = tlm.training.LevenbergMarquardtModule(
        network, solve_method="cholesky", max_batch_size=JACOBIAN_CHUNK_ROWS
    )
    for _ in range(workload.iterations):
        trainer.training_step(X, y)


@wrap_training
@torch.no_grad()
def prepare_functional_lm(workload, network, X, y):
    """Run a minimal Levenberg-Marquardt for one output, with `torch.func`."""
    weights = dict(network.named_parameters())
    damping = 1e-3
    compute_row_gradients = vmap(grad(lambda weights, x: functional_call(network, weights, x)[0]), (None, 0))
    theta = nn.utils.parameters_to_vector(network.parameters())
    residuals = network(X) - y
    identity = torch.eye(len(theta), dtype=X.dtype, device="cuda")
    for _ in range(workload.iterations):
        gauss_newton = torch.zeros_like(identity)
        gradient = torch.zeros_like(theta)
        for x, r in zip(X.split(JACOBIAN_CHUNK_ROWS), residuals.split(JACOBIAN_CHUNK_ROWS), strict=True):
            J = torch.cat([part.flatten(1) for part in compute_row_gradients(weights, x).values()], dim=1)
            gauss_newton.addmm_(J.T, J)
            gradient.addmv_(J.T, r[:, 0])
        for _ in range(20):
            factor, failed = torch.linalg.cholesky_ex(gauss_newton + damping * len(X) * identity)
            trial_theta = theta - torch.cholesky_solve(gradient[:, None], factor)[:, 0]
            nn.utils.vector_to_parameters(trial_theta, network.parameters())
            if not failed:
                trial_residuals = network(X) - y
                if trial_residuals.square().sum() < residuals.square().sum():
                    theta = trial_theta
                    residuals = trial_residuals
                    damping /= 10
                    break
            damping *= 10
    nn.utils.vector_to_parameters(theta, network.parameters())


@torch.no_grad()
def _predict(network, X):
    return network(torch.tensor(X).cuda()).cpu().numpy()
