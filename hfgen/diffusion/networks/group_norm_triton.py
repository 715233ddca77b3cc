"""dropout(silu(norm(x + offset)·(1 + scale) + shift)) on channels-last memory, and its gradient, in one kernel each.

A program takes one sample, SPAN channels that make whole groups, and a stretch of the positions. It passes over those
twice: to sum (SUMS), and then to write (WRITES). With several stretches, these are two launches: the first leaves
[stretches, K, N, C] in `sums`, and the second finds their totals there. Per-sample vectors are [N, C], and those that
are absent are None. The programs of all stretches store the same values in those that are results.
"""

import triton
import triton.language as tl


@triton.jit
def _pooled(of_channels: tl.tensor, lane: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    """For each channel, the mean over its group."""
    same = (lane[:, None] // GROUP) == (lane[None, :] // GROUP)
    return tl.sum(tl.where(same, of_channels[None, :], 0.0), 1) / GROUP


@triton.jit
def _vector(pointer: tl.tensor, at: tl.tensor, live: tl.tensor) -> tl.tensor:
    values = tl.zeros(at.shape, tl.float32)
    if pointer is not None:
        values = tl.load(pointer + at, live, 0.0).to(tl.float32)
    return values


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15)


@triton.jit
def _kept(seeds: tl.tensor, n: tl.tensor, at: tl.tensor, dropout: tl.tensor) -> tl.tensor:
    """0 or 1 / (1 − dropout), from a hash of the sample's seed and the element, so that no mask has to be stored."""
    seed = tl.load(seeds + n).to(tl.uint32)
    bits = _mix(_mix(at.to(tl.uint32) ^ seed) + seed) >> 8
    return tl.where(bits.to(tl.float32) >= dropout * 16777216.0, 1 / (1 - dropout), 0.0)


@triton.jit
def norm_forward(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    offset: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    seeds: tl.tensor,
    y: tl.tensor,
    statistics: tl.tensor,
    sums: tl.tensor,
    positions: tl.tensor,
    channels: tl.tensor,
    stretch: tl.tensor,
    eps: tl.tensor,
    dropout: tl.tensor,
    SILU: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
    SUMS: tl.constexpr,
    WRITES: tl.constexpr,
) -> None:
    n, lane = tl.program_id(0), tl.arange(0, LANES)
    c, live = tl.program_id(1) * SPAN + lane, lane < SPAN
    start, own = n.to(tl.int64) * positions * channels, n * channels + c
    part, plane = tl.program_id(2), tl.num_programs(0) * channels

    # The moments are taken about one pixel's value, so that they keep their digits when the mean dwarfs the spread.
    pivot = tl.load(x + start + (positions // 2) * channels + c, live, 0.0).to(tl.float32)
    if SUMS:
        plain, squares = tl.zeros((ROWS, LANES), tl.float32), tl.zeros((ROWS, LANES), tl.float32)
        for first in range(0, stretch, ROWS):
            row = part * stretch + first + tl.arange(0, ROWS)
            at, inside = row[:, None] * channels + c[None, :], (row < positions)[:, None] & live[None, :]
            centred = tl.where(inside, tl.load(x + start + at, inside, 0.0).to(tl.float32) - pivot[None, :], 0.0)
            plain += centred
            squares += centred * centred
        total, square_total = tl.sum(plain, 0), tl.sum(squares, 0)
    else:
        total, square_total = _vector(sums, own, live), _vector(sums, plane + own, live)

    if WRITES:
        residual = total / positions
        variance = tl.maximum(square_total / positions - residual * residual, 0.0)
        mean = pivot + residual + _vector(offset, own, live)
        deviation = mean - _pooled(mean, lane, GROUP)
        centre = pivot + residual - deviation
        inverse = 1 / tl.sqrt(_pooled(variance + deviation * deviation, lane, GROUP) + eps)
        tl.store(statistics + 2 * own, centre, live)
        tl.store(statistics + 2 * own + 1, inverse, live)

        factor = 1 + _vector(scale, own, live)
        gain = _vector(weight, c, live) * factor * inverse
        level = _vector(bias, c, live) * factor + _vector(shift, own, live)
        for first in range(0, stretch, ROWS):
            row = part * stretch + first + tl.arange(0, ROWS)
            at, inside = row[:, None] * channels + c[None, :], (row < positions)[:, None] & live[None, :]
            z = (tl.load(x + start + at, inside, 0.0).to(tl.float32) - centre[None, :]) * gain[None, :] + level[None, :]
            if SILU:
                z = z * tl.sigmoid(z)
            if seeds is not None:
                z = z * _kept(seeds, n, at, dropout)
            tl.store(y + start + at, z.to(y.dtype.element_ty), inside)
    else:
        tl.store(sums + 2 * part * plane + own, total, live)
        tl.store(sums + (2 * part + 1) * plane + own, square_total, live)


@triton.jit
def _upstream(
    x: tl.tensor,
    dy: tl.tensor,
    seeds: tl.tensor,
    n: tl.tensor,
    at: tl.tensor,
    inside: tl.tensor,
    centre: tl.tensor,
    inverse: tl.tensor,
    gain: tl.tensor,
    level: tl.tensor,
    dropout: tl.tensor,
    SILU: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The normalised input, and the gradient just before the activation. Both are 0 outside."""
    unit = tl.where(inside, (tl.load(x + at, inside, 0.0).to(tl.float32) - centre[None, :]) * inverse[None, :], 0.0)
    dz = tl.load(dy + at, inside, 0.0).to(tl.float32)
    if seeds is not None:
        dz = dz * _kept(seeds, n, at, dropout)
    if SILU:
        z = unit * gain[None, :] + level[None, :]
        gate = tl.sigmoid(z)
        dz = dz * gate * (1 + z * (1 - gate))
    return unit, dz


@triton.jit
def norm_backward(
    dy: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    seeds: tl.tensor,
    statistics: tl.tensor,
    dx: tl.tensor,
    small: tl.tensor,
    sums: tl.tensor,
    positions: tl.tensor,
    channels: tl.tensor,
    stretch: tl.tensor,
    dropout: tl.tensor,
    SILU: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
    SUMS: tl.constexpr,
    WRITES: tl.constexpr,
) -> None:
    """`small` is [5, N, C]: each sample's gradients of the weight, the bias, the offset, the scale and the shift."""
    n, lane = tl.program_id(0), tl.arange(0, LANES)
    c, live = tl.program_id(1) * SPAN + lane, lane < SPAN
    start, own = n.to(tl.int64) * positions * channels, n * channels + c
    centre, inverse = _vector(statistics, 2 * own, live), _vector(statistics, 2 * own + 1, live)
    w, b, factor = _vector(weight, c, live), _vector(bias, c, live), 1 + _vector(scale, own, live)
    gain, level = w * factor, b * factor + _vector(shift, own, live)
    part, plane = tl.program_id(2), tl.num_programs(0) * channels
    x, dy = x + start, dy + start

    if SUMS:
        plain, weighted = tl.zeros((ROWS, LANES), tl.float32), tl.zeros((ROWS, LANES), tl.float32)
        units = tl.zeros((ROWS, LANES), tl.float32)
        for first in range(0, stretch, ROWS):
            row = part * stretch + first + tl.arange(0, ROWS)
            at, inside = row[:, None] * channels + c[None, :], (row < positions)[:, None] & live[None, :]
            unit, dz = _upstream(x, dy, seeds, n, at, inside, centre, inverse, gain, level, dropout, SILU)
            plain += dz
            weighted += dz * unit
            units += unit
        d_level, d_gain, unit_total = tl.sum(plain, 0), tl.sum(weighted, 0), tl.sum(units, 0)
    else:
        d_level, d_gain = _vector(sums, own, live), _vector(sums, plane + own, live)
        unit_total = _vector(sums, 2 * plane + own, live)

    if WRITES:
        drift = _pooled(gain * d_level, lane, GROUP) / positions
        spread = _pooled(gain * d_gain, lane, GROUP) / positions
        tl.store(small + own, d_gain * factor, live)
        tl.store(small + plane + own, d_level * factor, live)
        tl.store(small + 2 * plane + own, inverse * (gain * d_level - positions * drift - unit_total * spread), live)
        tl.store(small + 3 * plane + own, d_gain * w + d_level * b, live)
        tl.store(small + 4 * plane + own, d_level, live)

        for first in range(0, stretch, ROWS):
            row = part * stretch + first + tl.arange(0, ROWS)
            at, inside = row[:, None] * channels + c[None, :], (row < positions)[:, None] & live[None, :]
            unit, dz = _upstream(x, dy, seeds, n, at, inside, centre, inverse, gain, level, dropout, SILU)
            result = inverse[None, :] * (gain[None, :] * dz - drift[None, :] - unit * spread[None, :])
            tl.store(dx + start + at, result.to(dx.dtype.element_ty), inside)
    else:
        tl.store(sums + 3 * part * plane + own, d_level, live)
        tl.store(sums + (3 * part + 1) * plane + own, d_gain, live)
        tl.store(sums + (3 * part + 2) * plane + own, unit_total, live)
