"""The programs in ndengine. `program_inputs` says what each does."""

import numpy
from program_inputs import CLASSES, HEADS, VOCABULARY, WIDTH

from ndengine import autograd, gluon, nd, np, npx
from ndengine.gluon import nn, rnn


def run(name, inputs):
    """A program's results, once all its work is done."""
    results = [numpy.asarray(x) for x in globals()[name](**inputs)]
    npx.waitall()
    return results


def loaded(net, weights, hybridize):
    arrays = {}
    for name, value in weights.items():
        if ".norm" in name:
            name = name.replace("weight", "gamma").replace("bias", "beta")
        arrays[name] = np.array(value)
    net.load_dict(arrays)
    if hybridize:
        net.hybridize()
    return net


def train(net, batches, optimizer, loss_fn=None, **settings):
    """Each step's loss. A batch ends with its labels."""
    loss_fn = loss_fn or gluon.loss.SoftmaxCrossEntropyLoss()
    trainer = gluon.Trainer(net.collect_params(), optimizer, settings)
    losses = []
    for batch in batches:
        *inputs, labels = (np.array(x) for x in batch)
        with autograd.record():
            loss = loss_fn(net(*inputs), labels).mean()
        loss.backward()
        trainer.step(1)
        losses.append(loss.item())
    return [losses]


def stack_of(kind, depth):
    layers = nn.HybridSequential()
    layers.add(*(kind() for _ in range(depth)))
    return layers


class Layer(gluon.HybridBlock):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(), nn.LayerNorm()
        self.qkv, self.out = nn.Dense(3 * WIDTH, flatten=False), nn.Dense(WIDTH, flatten=False)
        self.up, self.down = nn.Dense(2 * WIDTH, flatten=False), nn.Dense(WIDTH, flatten=False)

    def forward(self, x, mask=None, causal=False, past=None):
        batch, length, _ = x.shape
        qkv = self.qkv(self.norm1(x)).reshape(batch, length, 3, HEADS, -1).transpose(2, 0, 3, 1, 4)
        q, k, v = qkv[0], qkv[1], qkv[2]
        if past is not None:
            k, v = np.concatenate([past[0], k], axis=2), np.concatenate([past[1], v], axis=2)
        mixed = npx.scaled_dot_product_attention(q, k, v, mask=mask, causal=causal)
        x = x + self.out(mixed.transpose(0, 2, 1, 3).reshape(batch, length, WIDTH))
        return x + self.down(npx.leaky_relu(self.up(self.norm2(x)), act_type="gelu")), k, v


class Transformer(gluon.HybridBlock):
    def __init__(self, outputs, depth):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Dense(outputs, flatten=False)
        self.layers = stack_of(Layer, depth)

    def forward(self, tokens):
        x = self.embed(tokens)
        for layer in self.layers:
            x, _, _ = layer(x, causal=True)
        return self.head(x)


def transformer(weights, batches, hybridize):
    net = loaded(Transformer(CLASSES, 1), weights, hybridize)
    return train(net, batches, "adam", learning_rate=1e-3)


class Decoder(Transformer):
    def forward(self, token, caches):
        x, grown = self.embed(token), []
        for index, layer in enumerate(self.layers):
            x, k, v = layer(x, past=caches[2 * index : 2 * index + 2])
            grown += [k, v]
        return self.head(x[:, -1]), grown


def decoding(weights, requests, hybridize):
    net, results = loaded(Decoder(VOCABULARY, 2), weights, hybridize), []
    for first, prefix, noises in requests:
        tokens, caches = [np.array(first)], [np.array(x) for x in prefix]
        for noise in np.array(noises):
            logits, caches = net(tokens[-1], caches)
            tokens.append((logits + noise).argmax(axis=1, keepdims=True))
        results += [np.concatenate(tokens, axis=1), logits]
    return results


class Encoder(Transformer):
    def forward(self, tokens, mask):
        x = self.embed(tokens)
        for layer in self.layers:
            x, _, _ = layer(x, mask[:, None, None, :])
        return npx.softmax(self.head(x[:, 0]))


def encoder(weights, batches, hybridize):
    net = loaded(Encoder(CLASSES, 2), weights, hybridize)
    answers = [net(np.array(tokens), np.array(mask)).asnumpy() for tokens, mask in batches]
    return [numpy.concatenate(answers)]


class Messages(gluon.HybridBlock):
    def __init__(self):
        super().__init__()
        self.message, self.update = nn.Dense(32, "relu"), nn.Dense(32, "relu")

    def forward(self, x, source, target):
        messages = self.message(x[source] - x[target])
        received = npx.index_add(np.zeros_like(x), target[None], messages)
        return x + self.update(np.concatenate([x, 0.25 * received], axis=1))


class GraphNetwork(gluon.HybridBlock):
    def __init__(self):
        super().__init__()
        self.embed, self.layers, self.head = nn.Dense(32), stack_of(Messages, 2), nn.Dense(CLASSES)

    def forward(self, x, source, target):
        x = self.embed(x)
        for layer in self.layers:
            x = layer(x, source, target)
        return self.head(x)


def graph_network(weights, graphs, hybridize):
    net = loaded(GraphNetwork(), weights, hybridize)
    return train(net, graphs, "sgd", learning_rate=2e-3, momentum=0.9)


class ConvNet(gluon.HybridBlock):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2D(16, 3, padding=1, activation="relu")
        self.conv2 = nn.Conv2D(32, 3, padding=1, activation="relu")
        self.conv3 = nn.Conv2D(32, 3, strides=2, padding=1, activation="relu")
        self.pool, self.mean, self.head = nn.MaxPool2D(2), nn.GlobalAvgPool2D(), nn.Dense(CLASSES)

    def forward(self, x):
        return self.head(self.mean(self.conv3(self.conv2(self.pool(self.conv1(x))))))


def cnn(weights, batches, hybridize):
    net = loaded(ConvNet(), weights, hybridize)
    return train(net, batches, "sgd", learning_rate=1e-3, momentum=0.9)


class Tagger(gluon.HybridBlock):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, 32), nn.Dense(CLASSES, flatten=False)
        self.lstm = rnn.LSTM(WIDTH, layout="NTC", input_size=32)

    def forward(self, tokens):
        return self.head(self.lstm(self.embed(tokens)))


def lstm_tagger(weights, batches, hybridize):
    parts = [value.ravel() for name, value in weights.items() if name.startswith("lstm")]
    others = {name: value for name, value in weights.items() if not name.startswith("lstm")}
    net = loaded(Tagger(), others | {"lstm.rnn_param": numpy.concatenate(parts)}, hybridize)
    return train(net, batches, "adam", learning_rate=3e-3)


class Perceptron(gluon.HybridBlock):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Dense(128, "relu"), nn.Dense(128, "relu")
        self.head = nn.Dense(CLASSES)

    def forward(self, x):
        return self.head(self.second(self.first(x)))


def mlp(weights, batches, hybridize):
    net = loaded(Perceptron(), weights, hybridize)
    return train(net, batches, "sgd", learning_rate=2e-3, momentum=0.9)


class Recommender(gluon.HybridBlock):
    def __init__(self):
        super().__init__()
        self.history, self.item = nn.Embedding(2000, 32), nn.Embedding(2000, 32)
        self.hidden, self.head = nn.Dense(64, "tanh"), nn.Dense(1)

    def forward(self, seen, owners, counts, items):
        item = self.item(items)
        taste = npx.index_add(np.zeros_like(item), owners[None], self.history(seen))
        both = np.concatenate([taste / counts[:, None], item], axis=1)
        return self.head(self.hidden(both))[:, 0]


def recommender(weights, batches, hybridize):
    net = loaded(Recommender(), weights, hybridize)
    batches = (
        (seen, numpy.arange(len(counts)).repeat(counts), counts, items, ratings)
        for seen, counts, items, ratings in batches
    )
    return train(net, batches, "adam", gluon.loss.L2Loss(weight=2), learning_rate=1e-3)


def regression_nd(first, batches):
    w, b, losses = nd.array(first), nd.zeros(CLASSES), []
    w.attach_grad()
    b.attach_grad()
    for rows, labels in batches:
        x, y = nd.array(rows), nd.array(labels)
        with autograd.record():
            loss = -nd.pick(nd.log_softmax(nd.dot(x, w) + b), y).mean()
        loss.backward()
        for parameter in (w, b):
            parameter -= 0.2 * parameter.grad
        losses.append(loss.asscalar())
    return [losses, w.asnumpy()]


def kmeans_nd(first, batches):
    centres, k = nd.array(first), len(first)
    totals = nd.ones((k, 1))
    for batch in batches:
        x = nd.array(batch)
        distances = (centres * centres).sum(axis=1) - 2 * nd.dot(x, centres, transpose_b=True)
        members = nd.one_hot(distances.argmin(axis=1), k)
        counts = members.sum(axis=0).expand_dims(1)
        totals += counts
        centres += (nd.dot(members, x, transpose_a=True) - counts * centres) / totals
    return [centres.asnumpy(), totals.asnumpy()]


def rejection_sampling(draws):
    count, moments = 0, np.zeros((2, 2))
    for square, chances in draws:
        points, chance = 2 * np.array(square) - 1, np.array(chances)
        inside = (points * points).sum(axis=1) < 1
        points, chance = points[inside], chance[inside]
        x, y = points[:, 0], points[:, 1]
        kept = points[chance < np.exp(-2 * (y - x) ** 2) * np.cos(x) ** 2]
        count += len(kept)
        moments += kept.T @ kept
    return [float(count), moments / count]


def particle_filter(first, moves):
    particles, track = np.asarray(first), []
    for seen, noise, offset, count in moves:
        particles = particles + 0.3 * np.asarray(noise)
        weights = npx.softmax(-2 * ((particles - np.asarray(seen)) ** 2).sum(axis=1))
        track.append(weights @ particles)
        marks = (np.arange(count, dtype="float64") + offset) / count
        chosen = np.searchsorted(np.cumsum(weights), marks)
        particles = particles[np.minimum(chosen, len(particles) - 1)]
    return [np.stack(track)]


def elimination(systems):
    solutions = []
    for system in systems:
        a, n = np.asarray(system), len(system)
        for k in range(n - 1):
            pivot = k + int(np.abs(a[k:, k]).argmax())
            if pivot != k:
                a[[k, pivot]] = a[[pivot, k]]
            a[k + 1 :, k:] -= (a[k + 1 :, k] / a[k, k])[:, None] * a[k, k:]
        x = a[:, n].copy()
        for k in reversed(range(n)):
            x[k] /= a[k, k]
            x[:k] -= a[:k, k] * x[k]
        solutions.append(x)
    return solutions


def suppression(pictures):
    kept = []
    for corners, scores in pictures:
        boxes, order = np.array(corners), np.argsort(-np.array(scores))
        areas = (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])
        while len(order):
            best, order = int(order[0]), order[1:]
            kept.append(best)
            box, rest = boxes[best], boxes[order]
            sides = np.minimum(box[2:], rest[:, 2:]) - np.maximum(box[:2], rest[:, :2])
            sides = np.maximum(sides, 0)
            shared = sides[:, 0] * sides[:, 1]
            order = order[shared <= 0.5 * (areas[best] + areas[order] - shared)]
    return [kept]
