"""PyTorch: eager with its fused layers and optimizers, or with the whole step compiled."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from workloads.declaring import Function, Program

from peers.library import BETAS, EPSILON, MOMENTUM, SLOTS, Library

LOSSES = {
    "cross_entropy": functional.cross_entropy,
    "logistic": functional.binary_cross_entropy_with_logits,
    "squared": functional.mse_loss,
}


class Images(torch.utils.data.Dataset):
    """Does to each image what torchvision's transforms do, without their checks."""

    def __init__(self, images: Any, labels: Any, crop: Any, mean: float, deviation: float) -> None:
        self.images, self.labels = torch.from_numpy(images), labels.tolist()
        self.crop, self.mean, self.deviation = crop, mean, deviation

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, k: int) -> Any:
        x = self.images[k]
        if self.crop:
            edge = (len(x) - self.crop) // 2
            x = x[edge : edge + self.crop, edge : edge + self.crop]
            x = x.flip(1) if torch.rand(1) < 0.5 else x
        x = x.permute(2, 0, 1).contiguous().float().div_(255)
        return x.sub_(self.mean).div_(self.deviation), self.labels[k]


class Torch(Library):
    """Layers call what the modules of `torch.nn` call, which saves the modules' overhead."""

    xp = torch
    relu, tanh, sigmoid, erf = torch.relu, torch.tanh, torch.sigmoid, torch.erf
    gelu, concatenate = functional.gelu, torch.cat
    fused = True
    #: What backward is limited to, where an input needs a gradient only on the way.
    wanted: Any = None

    def convert(self, values: np.ndarray) -> Any:
        return torch.tensor(values)

    def _laid_out(self, x: Any) -> Any:
        if x.ndim == 4 and (self.variant == "compiled" or not self.alternative()):
            return x.to(memory_format=torch.channels_last)
        return x

    def images(self, *shape: int) -> Any:
        return self._laid_out(self.normal(*shape))

    def _learned(self, weights: Sequence[np.ndarray]) -> list[Any]:
        made = [self._laid_out(self.convert(w)).requires_grad_(self.training) for w in weights]
        self.parameters += made
        return made

    def make_parameter(self, values: np.ndarray) -> Function:
        [weight] = self._learned([values])
        return lambda: weight

    def make_dense(self, weights: list[np.ndarray], activation: str | None) -> Function:
        learned = self._learned(weights)
        return self.activated(lambda x: functional.linear(x, *learned), activation)

    def make_conv(
        self, weights: list[np.ndarray], activation: Any, stride: int, padding: int, groups: int
    ) -> Function:
        weight, bias, *_ = *self._learned(weights), None
        conv = functional.conv2d if weight.ndim == 4 else functional.conv1d
        return self.activated(
            lambda x: conv(x, weight, bias, stride, padding, 1, groups), activation
        )

    def make_batch_norm(self, weights: list[np.ndarray]) -> Function:
        gain, shift = self._learned(weights)
        running = torch.zeros_like(gain), torch.ones_like(gain)
        return lambda x: functional.batch_norm(x, *running, gain, shift, self.training)

    def make_layer_norm(self, weights: list[np.ndarray]) -> Function:
        learned, shape = self._learned(weights), weights[0].shape
        return lambda x: functional.layer_norm(x, shape, *learned)

    def make_embedding(self, values: np.ndarray, sparse: bool = False) -> Function:
        [table] = self._learned([values])
        return lambda ids: functional.embedding(ids, table, sparse=sparse)

    def make_sparse_embedding(self, values: np.ndarray) -> Function:
        self.fused = False  # the fused optimizers take no sparse gradients
        return self.make_embedding(values, sparse=True)

    def csr(self, parts: tuple[np.ndarray, ...], shape: tuple[int, int]) -> Any:
        return tuple(map(self.array, (parts[0], parts[1], parts[2][:-1])))

    def make_sparse_dense(self, values: np.ndarray) -> Function:
        self.fused = False
        [weight] = self._learned([values])
        # This is PyTorch's CSR product that has a sparse gradient.
        return lambda csr: functional.embedding_bag(
            csr[1], weight, csr[2], mode="sum", sparse=True, per_sample_weights=csr[0]
        )

    def make_recurrent(self, mode: str, weights: list[np.ndarray]) -> Function:
        learned, hidden = self._learned(weights), weights[1].shape[1]

        def layer(xs: Any) -> Any:
            start = xs.new_zeros(1, xs.shape[1], hidden)
            run, state = (torch.lstm, (start, start)) if mode == "lstm" else (torch.gru, start)
            return run(xs, state, learned, True, 1, 0.0, self.training, False, False)[0]

        return layer

    def max_pool(self, size: int, padding: int = 0, dims: int = 2) -> Function:
        pool = functional.max_pool2d if dims == 2 else functional.max_pool1d
        return lambda x: pool(x, size, 2, padding)

    def mean_pool(self, dims: int) -> Function:
        pool = functional.adaptive_avg_pool2d if dims == 2 else functional.adaptive_avg_pool1d
        return lambda x: pool(x, 1)

    def flatten(self) -> Function:
        return lambda x: x.flatten(1)

    def loss(self, name: str) -> Function:
        return LOSSES[name]

    def zeros(self, *shape: int) -> Any:
        return torch.zeros(shape, dtype=getattr(torch, self.dtype))

    def floats(self, x: Any) -> Any:
        return x.to(getattr(torch, self.dtype))

    def split(self, x: Any, count: int) -> Any:
        return x.chunk(count, -1)

    def softmax(self, x: Any) -> Any:
        return x.softmax(-1)

    def attention(self, q: Any, k: Any, v: Any, causal: bool) -> Any:
        return functional.scaled_dot_product_attention(q, k, v, is_causal=causal)

    def slope(self, function: Function, x: Any) -> Any:
        if self.variant == "compiled":
            return torch.func.grad(lambda x: function(x).sum())(x)
        self.wanted = self.parameters
        return torch.autograd.grad(function(x.requires_grad_()).sum(), x, create_graph=True)[0]

    def gradients(self, function: Function, *xs: Any) -> Any:
        y = function(*(x.requires_grad_() for x in xs))
        return y, *torch.autograd.grad(y.sum() if y.ndim else y, xs)

    def loader(self, images: Any, labels: Any, batch: int, crop: Any, **scaling: float) -> Any:
        return torch.utils.data.DataLoader(Images(images, labels, crop, **scaling), batch, True)

    def _compiled(self, function: Function, program: Program) -> Function:
        torch.compiler.reset()
        torch._dynamo.config.trace_autograd_ops = True
        torch._inductor.config.freezing = not self.training
        return torch.compile(function, fullgraph=True, dynamic=None if program.varying else False)

    def runner(self, program: Program) -> Function:
        if not self.parameters:
            return super().runner(program)
        net = self._compiled(program.net, program) if self.variant == "compiled" else program.net
        return torch.inference_mode()(functools.partial(program.use, net))

    def trainer(self, program: Program) -> Function:
        def loss_of(*batch: Any) -> Any:
            losses = program.use(program.net, *batch)
            return losses.mean() if losses.ndim else losses

        if self.variant == "compiled":
            return self._compiled(self._whole_step(loss_of), program)
        kind, options = {
            "SGD": (torch.optim.SGD, {}),
            "momentum": (torch.optim.SGD, {"momentum": MOMENTUM}),
            "Adam": (torch.optim.Adam, {"betas": BETAS, "eps": EPSILON}),
        }[self.case.optimizer]
        optimizer = kind(self.parameters, self.rate, fused=self.fused, **options)

        def step(*batch: Any) -> Any:
            optimizer.zero_grad()
            loss = loss_of(*batch)
            loss.backward(inputs=self.wanted)
            optimizer.step()
            return loss

        return step

    def _whole_step(self, loss_of: Function) -> Function:
        weights, clock = self.parameters, self.clock()
        states = [[torch.zeros_like(w) for _ in range(SLOTS[self.case.optimizer])] for w in weights]

        def assign(olds: list[Any], news: list[Any]) -> None:
            for old, new in zip(olds, news, strict=True):
                old.copy_(new)

        def step(*batch: Any) -> Any:
            loss = loss_of(*batch)
            grads = torch.autograd.grad(loss, weights)
            with torch.no_grad():
                for weight, grad, state in zip(weights, grads, states, strict=True):
                    assign([weight, *state], self.updated(weight, grad, state, clock))
                assign(clock, self.ticked(clock))
            return loss.detach()

        return step

    def fetch(self, array: Any) -> np.ndarray:
        return array.detach().numpy()
