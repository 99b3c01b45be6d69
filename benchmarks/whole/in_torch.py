"""The programs in PyTorch eager. `program_inputs` says what each does."""

import numpy
import torch
import torch._dynamo  # the first optimizer would import these, on the clock
import torch.profiler._cupti_monitor
from program_inputs import CLASSES, HEADS, VOCABULARY, WIDTH
from torch import from_numpy, nn
from torch.nn import functional as F


def run(name, inputs):
    results = globals()[name](**inputs)
    return [x.numpy() if torch.is_tensor(x) else numpy.asarray(x) for x in results]


def loaded(net, weights):
    net.load_state_dict({name: from_numpy(value) for name, value in weights.items()})
    return net


def cross_entropy(logits, labels):
    return F.cross_entropy(logits.flatten(0, -2), labels.flatten())


def train(net, batches, kind, loss_fn=cross_entropy, **settings):
    """Each step's loss. A batch ends with its labels."""
    optimizer = kind(net.parameters(), fused=True, **settings)
    losses = []
    for batch in batches:
        *inputs, labels = (from_numpy(x) for x in batch)
        optimizer.zero_grad()
        loss = loss_fn(net(*inputs), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return [losses]


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x, mask=None, causal=False, past=None):
        batch, length, _ = x.shape
        qkv = self.qkv(self.norm1(x)).view(batch, length, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        q, k, v = qkv.unbind()
        if past is not None:
            k, v = torch.cat([past[0], k], dim=2), torch.cat([past[1], v], dim=2)
        mixed = F.scaled_dot_product_attention(q, k, v, attn_mask=mask, is_causal=causal)
        x = x + self.out(mixed.transpose(1, 2).reshape(batch, length, WIDTH))
        return x + self.down(F.gelu(self.up(self.norm2(x)))), k, v


class Transformer(nn.Module):
    def __init__(self, outputs, depth):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, outputs)
        self.layers = nn.ModuleList(Layer() for _ in range(depth))

    def forward(self, tokens):
        x = self.embed(tokens)
        for layer in self.layers:
            x, _, _ = layer(x, causal=True)
        return self.head(x)


def transformer(weights, batches):
    return train(loaded(Transformer(CLASSES, 1), weights), batches, torch.optim.Adam, lr=1e-3)


class Decoder(Transformer):
    def forward(self, token, caches):
        x, grown = self.embed(token), []
        for index, layer in enumerate(self.layers):
            x, k, v = layer(x, past=caches[2 * index : 2 * index + 2])
            grown += [k, v]
        return self.head(x[:, -1]), grown


@torch.inference_mode()
def decoding(weights, requests):
    net, results = loaded(Decoder(VOCABULARY, 2), weights).eval(), []
    for first, prefix, noises in requests:
        tokens, caches = [from_numpy(first)], [from_numpy(x) for x in prefix]
        for noise in from_numpy(noises):
            logits, caches = net(tokens[-1], caches)
            tokens.append((logits + noise).argmax(dim=1, keepdim=True))
        results += [torch.cat(tokens, dim=1), logits]
    return results


class Encoder(Transformer):
    def forward(self, tokens, mask):
        x = self.embed(tokens)
        for layer in self.layers:
            x, _, _ = layer(x, mask[:, None, None, :])
        return self.head(x[:, 0]).softmax(-1)


@torch.inference_mode()
def encoder(weights, batches):
    net = loaded(Encoder(CLASSES, 2), weights).eval()
    answers = [net(from_numpy(tokens), from_numpy(mask)).numpy() for tokens, mask in batches]
    return [numpy.concatenate(answers)]


class Messages(nn.Module):
    def __init__(self):
        super().__init__()
        self.message, self.update = nn.Linear(32, 32), nn.Linear(64, 32)

    def forward(self, x, source, target):
        messages = self.message(x.index_select(0, source) - x.index_select(0, target)).relu_()
        received = torch.zeros_like(x).index_add_(0, target, messages)
        return x + self.update(torch.cat([x, 0.25 * received], dim=1)).relu_()


class GraphNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(16, 32), nn.Linear(32, CLASSES)
        self.layers = nn.ModuleList(Messages() for _ in range(2))

    def forward(self, x, source, target):
        x = self.embed(x)
        for layer in self.layers:
            x = layer(x, source, target)
        return self.head(x)


def graph_network(weights, graphs):
    return train(loaded(GraphNetwork(), weights), graphs, torch.optim.SGD, lr=2e-3, momentum=0.9)


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(3, 16, 3, padding=1), nn.Conv2d(16, 32, 3, padding=1)
        self.conv3, self.head = nn.Conv2d(32, 32, 3, stride=2, padding=1), nn.Linear(32, CLASSES)

    def forward(self, x):
        x = F.max_pool2d(self.conv1(x).relu_(), 2)
        return self.head(self.conv3(self.conv2(x).relu_()).relu_().mean((2, 3)))


def cnn(weights, batches):
    net = loaded(ConvNet(), weights).to(memory_format=torch.channels_last)
    return train(net, batches, torch.optim.SGD, lr=1e-3, momentum=0.9)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, 32), nn.Linear(WIDTH, CLASSES)
        self.lstm = nn.LSTM(32, WIDTH, batch_first=True)

    def forward(self, tokens):
        return self.head(self.lstm(self.embed(tokens))[0])


def lstm_tagger(weights, batches):
    return train(loaded(Tagger(), weights), batches, torch.optim.Adam, lr=3e-3)


class Perceptron(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(64, 128), nn.Linear(128, 128)
        self.head = nn.Linear(128, CLASSES)

    def forward(self, x):
        return self.head(self.second(self.first(x).relu_()).relu_())


def mlp(weights, batches):
    return train(loaded(Perceptron(), weights), batches, torch.optim.SGD, lr=2e-3, momentum=0.9)


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.history, self.item = nn.EmbeddingBag(2000, 32, mode="mean"), nn.Embedding(2000, 32)
        self.hidden, self.head = nn.Linear(64, 64), nn.Linear(64, 1)

    def forward(self, seen, offsets, items):
        both = torch.cat([self.history(seen, offsets), self.item(items)], dim=1)
        return self.head(self.hidden(both).tanh())[:, 0]


def recommender(weights, batches):
    net = loaded(Recommender(), weights)
    batches = ((seen, counts.cumsum() - counts, *rest) for seen, counts, *rest in batches)
    return train(net, batches, torch.optim.Adam, F.mse_loss, lr=1e-3)


def regression_nd(first, batches):
    w, b = torch.tensor(first, requires_grad=True), torch.zeros(CLASSES, requires_grad=True)
    losses = []
    for rows, labels in batches:
        loss = F.cross_entropy(torch.addmm(b, from_numpy(rows), w), from_numpy(labels))
        loss.backward()
        with torch.no_grad():
            for parameter in (w, b):
                parameter.sub_(parameter.grad, alpha=0.2)
                parameter.grad = None
        losses.append(loss.item())
    return [losses, w.detach()]


@torch.inference_mode()
def kmeans_nd(first, batches):
    centres, k = torch.tensor(first), len(first)
    totals = torch.ones(k, 1)
    for batch in batches:
        x = from_numpy(batch)
        distances = torch.addmm((centres * centres).sum(dim=1), x, centres.T, alpha=-2)
        members = F.one_hot(distances.argmin(dim=1), k).float()
        counts = members.sum(dim=0)[:, None]
        totals += counts
        centres += (members.T @ x - counts * centres) / totals
    return [centres, totals]


@torch.inference_mode()
def rejection_sampling(draws):
    count, moments = 0, torch.zeros(2, 2)
    for square, chances in draws:
        points, chance = 2 * from_numpy(square) - 1, from_numpy(chances)
        inside = (points * points).sum(dim=1) < 1
        points, chance = points[inside], chance[inside]
        x, y = points[:, 0], points[:, 1]
        kept = points[chance < torch.exp(-2 * (y - x) ** 2) * torch.cos(x) ** 2]
        count += len(kept)
        moments += kept.T @ kept
    return [float(count), moments / count]


@torch.inference_mode()
def particle_filter(first, moves):
    particles, track = from_numpy(first), []
    for seen, noise, offset, count in moves:
        particles = particles.add(from_numpy(noise), alpha=0.3)
        weights = (-2 * ((particles - from_numpy(seen)) ** 2).sum(dim=1)).softmax(0)
        track.append(weights @ particles)
        marks = (torch.arange(count, dtype=torch.float64) + offset) / count
        chosen = torch.searchsorted(weights.cumsum(0), marks)
        particles = particles[chosen.clamp_(max=len(particles) - 1)]
    return [torch.stack(track)]


@torch.inference_mode()
def elimination(systems):
    solutions = []
    for system in systems:
        a, n = torch.tensor(system), len(system)
        for k in range(n - 1):
            pivot = k + int(a[k:, k].abs().argmax())
            if pivot != k:
                a[[k, pivot]] = a[[pivot, k]]
            a[k + 1 :, k:] -= (a[k + 1 :, k] / a[k, k])[:, None] * a[k, k:]
        x = a[:, n].clone()
        for k in reversed(range(n)):
            x[k] /= a[k, k]
            x[:k] -= a[:k, k] * x[k]
        solutions.append(x)
    return solutions


@torch.inference_mode()
def suppression(pictures):
    kept = []
    for corners, scores in pictures:
        boxes, order = from_numpy(corners), from_numpy(scores).argsort(descending=True)
        areas = (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])
        while len(order):
            best, order = int(order[0]), order[1:]
            kept.append(best)
            box, rest = boxes[best], boxes[order]
            sides = torch.minimum(box[2:], rest[:, 2:]) - torch.maximum(box[:2], rest[:, :2])
            sides = sides.clamp_(min=0)
            shared = sides[:, 0] * sides[:, 1]
            order = order[shared <= 0.5 * (areas[best] + areas[order] - shared)]
    return [kept]
