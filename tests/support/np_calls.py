"""Calls of `np` functions, as source text that runs under ndengine, NumPy and MXNet alike."""

import numpy

#: The arrays that the calls name.
VALUES = {
    "a": numpy.array([[0.5, -1.25, 2.0], [3.5, 0.75, -0.25]], "float32"),
    "b": numpy.array([[1.5, 2.25, 0.5], [0.25, 3.0, 1.75]], "float32"),
    "u": numpy.array([0.3, -0.6, 0.1], "float32"),
    "v": numpy.array([1.5, 4.0, 2.5, 9.0, 3.0], "float32"),
    "s": numpy.array([[2.0, 1.0, 0.5], [0.25, 3.0, 1.5], [4.0, 0.75, 5.0]], "float32"),
    "c": (numpy.arange(24, dtype="float32").reshape(2, 3, 4) * 7 % 24 - 9) / 4,
    "n": numpy.array([[1.0, numpy.nan, 3.0], [-numpy.inf, 2.0, numpy.inf]], "float32"),
    "g": numpy.array([[1.0, numpy.nan, 3.0], [4.0, 2.0, 7.0]], "float32"),
    "i": numpy.array([2, 0, 1, 2], "int64"),
    "j": numpy.array([12, 18, 7, 5], "int64"),
    "m": numpy.array([[True, False, True], [False, False, True]]),
}

_UNARY = """
abs absolute arcsin arccos arctan arcsinh arctanh asin acos atan asinh atanh cbrt ceil cos cosh
deg2rad degrees exp expm1 fabs fix floor log1p negative positive rad2deg radians real reciprocal
rint sign signbit sin sinh square tan tanh trunc copy logical_not i0 modf frexp spacing
"""
_BINARY = """
add subtract multiply divide true_divide floor_divide mod remainder fmod maximum minimum fmax fmin
hypot arctan2 atan2 copysign logaddexp equal not_equal less less_equal greater greater_equal
logical_and logical_or logical_xor heaviside divmod isclose allclose array_equal array_equiv
"""
_INTEGRAL = """bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift gcd lcm
    intersect1d union1d setdiff1d setxor1d isin"""
_REDUCING = "sum prod mean max min amax amin std var median argmax argmin ptp count_nonzero"
_SKIPPING = "nansum nanprod nanmax nanmin nanstd nanvar nanmedian"

_SPELLED_OUT = """
np.array([[1, 2]], dtype='int32'); np.asarray([1.5], dtype='float64'); np.arange(1, 7, step=2)
np.zeros((2, 1), dtype='int8', order='C'); np.ones(shape=3); np.full((2,), fill_value=7)
np.zeros_like(a, dtype='int32'); np.ones_like(i); np.full_like(a, fill_value=2); np.identity(2)
np.empty((0, 2)); np.empty_like(a[:0]); np.eye(2, M=3, k=1); np.tri(3, M=2, k=-1)
np.linspace(0, 1, num=4, endpoint=False); np.logspace(0, 2, num=3, base=2.0); np.indices((2, 3))
np.hanning(5); np.hamming(M=4); np.blackman(6); np.meshgrid(u, v, indexing='ij'); np.vander(u, N=4)
np.tril(s, k=-1); np.triu(s, k=1); np.diag(u, k=1); np.diag(a); np.diagflat(a, k=-1)
np.diagonal(c, offset=1, axis1=1, axis2=2); np.trace(c, offset=1, axis1=0, axis2=2)
np.tril_indices(3, k=-1, m=4); np.triu_indices(3, k=1); np.triu_indices_from(s, k=1)
np.tril_indices_from(s); np.diag_indices_from(s); np.unravel_index(i, (2, 2)); np.ix_(i, i)
np.power(b, a); np.pow(b, 2); np.float_power(b, a); np.ldexp(v[:4], i); np.invert(j)
np.bitwise_not(j); np.bitwise_invert(j); np.around(a * 1.1, decimals=1); np.round(v * 1.1)
np.clip(a, a_min=0, a_max=1); np.clip(a, None, 1); np.nan_to_num(n, nan=1, posinf=2, neginf=-2)
np.add(a, b, out=np.zeros_like(a)); np.where(m, a, b); np.where(m, a, 0); np.where(m); np.dot(a, s)
np.matmul(a, s); np.inner(a, b); np.outer(u, v); np.kron(a, u); np.vdot(a, b)
np.cross(a, b, axis=1); np.tensordot(a, c, axes=2); np.einsum('ij,jk->ik', a, s); np.any(m, axis=0)
np.all(m, axis=1, keepdims=True); np.sum(a, dtype='float64'); np.sum(a, initial=2)
np.std(a, ddof=1); np.var(a, axis=0, correction=1); np.cumsum(a, axis=1); np.cumprod(a)
np.nancumsum(g, axis=0); np.nancumprod(g, axis=1); np.nanargmax(g, axis=1); np.nanargmin(g)
np.nanquantile(g, 0.3); np.nanpercentile(g, 40, axis=1)
np.average(a, axis=1, weights=b, returned=True); np.average(a); np.quantile(c, b[1, :1], axis=1)
np.quantile(v, 0.3, keepdims=True); np.percentile(a, 30, axis=1); np.cov(a, b, ddof=0)
np.corrcoef(s, rowvar=False); np.correlate(v, u, mode='same'); np.bincount(i, minlength=5)
np.bincount(i, weights=v[:4]); np.histogram(v, bins=3, range=(0, 9)); np.digitize(v, np.sort(b[0]))
np.histogram2d(a[0], b[0], bins=2); np.histogram_bin_edges(v, bins=2); np.reshape(a, (3, -1))
np.ravel(a); np.transpose(c, axes=(1, 0, 2)); np.permute_dims(c, (2, 0, 1))
np.swapaxes(c, axis1=0, axis2=2); np.moveaxis(c, source=0, destination=-1)
np.rollaxis(c, 2, start=1); np.expand_dims(a, axis=1); np.squeeze(a[:1], axis=0)
np.atleast_1d(v[0]); np.atleast_2d(u); np.atleast_3d(a, u); np.broadcast_to(u, shape=(2, 3))
np.broadcast_arrays(a, u); np.concatenate([a, b], axis=1); np.concat([a, u], axis=None)
np.stack([a, b], axis=-1); np.vstack([a, b]); np.hstack([u, v]); np.dstack([a, b])
np.column_stack([u, u]); np.append(a, b, axis=0); np.split(c, 2, axis=2); np.array_split(v, 3)
np.hsplit(a, [1]); np.vsplit(a, 2); np.dsplit(c, [1, 3]); np.tile(a, reps=(2, 1, 2))
np.repeat(a, repeats=2, axis=1); np.resize(a, new_shape=(4, 2)); np.flip(c, axis=1); np.flipud(a)
np.fliplr(a); np.rot90(c, k=3, axes=(1, 2)); np.roll(a, shift=2, axis=1); np.roll(a, -1)
np.delete(a, obj=1, axis=1); np.delete(v, slice(0, 4, 2)); np.insert(a, 1, values=5.0, axis=1)
np.insert(v, i, v[:4]); np.pad(a, pad_width=((1, 0), (0, 2)), mode='constant', constant_values=3)
np.pad(s, ((1, 1), (2, 0)), mode='reflect'); np.pad(s, ((1, 1), (2, 0)), mode='edge')
np.pad(s, ((1, 1), (2, 0)), mode='symmetric'); np.pad(v, ((1, 2),), mode='minimum')
np.sort(a, axis=0); np.argsort(c, axis=1); np.partition(v, 2)[2]; np.argpartition(v, 2)[2]
np.lexsort((j, i)); np.searchsorted(np.sort(v), a, side='right'); np.nonzero(m); np.argwhere(m)
np.flatnonzero(m); np.take(a, i, axis=1); np.take(v, j, mode='wrap'); np.take(v, j, mode='clip')
np.take_along_axis(a, np.argsort(b), axis=1); np.choose(i[:3], [u, a[0], b[0]]); np.extract(m, a)
np.compress(m[0], a, axis=1); np.select([m, a > 0], [a, b], default=9); np.trim_zeros(i[1:] * v[:3])
np.unique(i, return_index=True, return_inverse=True, return_counts=True); np.unique(m * a, axis=0)
np.unique_values(i[1:2]); np.packbits(m, axis=1); np.unpackbits(j.astype('uint8'))
np.diff(c, n=2, axis=2); np.ediff1d(v, to_end=1.0, to_begin=u); np.unwrap(v)
np.interp(b[0], np.sort(v), v, left=0.0); np.polyval(u, a); np.polyadd(u, v); np.polysub(u, v)
np.polymul(u, v); np.polydiv(v, v[1:3]); np.polyint(u); np.poly(u); np.polyfit(u, a[0], deg=1)
np.sort(np.roots(u)); np.apply_along_axis(lambda x: x[:2] * 2, 1, c); np.shape(c); np.ndim(c)
np.size(c); np.shares_memory(a, b); np.may_share_memory(a, a[1]); np.finfo('float32').eps
np.iinfo('int8').min; a.reshape(3, 2); a.T; c.transpose(2, 0, 1); c.swapaxes(0, 1); a.flatten()
a[:1].squeeze(axis=0); a.sum(axis=0, keepdims=True); a.mean(axis=1); a.max(axis=1); a.min()
a.prod(axis=0); a.std(axis=1); a.var(); a.argmax(axis=1); a.argmin(); a.cumsum(axis=0)
a.clip(min=0, max=1); a.round(decimals=1); a.dot(s); a.repeat(2, axis=0); a.take(i, axis=1)
a.argsort(axis=0); a.diagonal(offset=1); m.any(); m.all(axis=0); m.nonzero()
a.astype('int32', copy=False); a.copy(order='C'); a.item(1); c.mT; j << i; j >> 1; j // 5; j % 5; ~m
m & m[0]; -a; abs(a); 2 ** a; a @ s
"""

#: Calls that NumPy 2 and MXNet 2 both have.
COMMON = [
    *(f"np.{name}(u)" for name in _UNARY.split()),
    *(f"np.{name}(v)" for name in "sqrt log log2 log10 arccosh acosh".split()),
    *(f"np.{name}(n)" for name in "isnan isinf isfinite isposinf isneginf".split()),
    *(f"np.{name}(a, b)" for name in _BINARY.split()),
    *(f"np.{name}(j, i)" for name in _INTEGRAL.split()),
    *(f"np.{name}(c, axis=1, keepdims=True)" for name in _REDUCING.split()),
    *(f"np.{name}(g, axis=1)" for name in _SKIPPING.split()),
    *(call for line in _SPELLED_OUT.strip().splitlines() for call in line.split("; ")),
]


def evaluate(np, call, arrays):
    """The value of one of the calls in these tests, as a flat list of results."""
    result = eval(call, {"np": np, **arrays})
    return list(result) if isinstance(result, (tuple, list)) else [result]
