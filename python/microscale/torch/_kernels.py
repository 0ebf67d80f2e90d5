"""Triton kernels that give the scalar codec's bits, for any format that `_device.Codec` describes.

Values are handled as float32 bits. Only exact or correctly rounded operations are used, and none of
Triton's casts to narrow floats but float16's, so its interpreter computes what a GPU does.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

MAGNITUDE, EXPONENT, NAN = (tl.constexpr(bits) for bits in [0x7FFFFFFF, 0x7F800000, 0x7FC00000])
SMALLEST_NORMAL = tl.constexpr(2.0**-126)


@triton.jit
def as_bits(values: tensor) -> tensor:
    return values.to(tl.int32, bitcast=True)


@triton.jit
def as_floats(bits: tensor) -> tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def power_of_two(exponent: tensor) -> tensor:
    return as_floats(tl.maximum((exponent + 127) << 23, 1 << 22))


@triton.jit
def locate(blocks: tensor, length: tensor, inner: tensor, L: constexpr) -> tuple[tensor, ...]:
    """A program's blocks of values of shape [outer, length, inner]: their numbers in stored order,
    and the places of their values, with whether each exists."""
    ids = tl.program_id(0).to(tl.int64) * L.tile + tl.arange(0, L.tile)
    within = tl.arange(0, L.block_len)[None, :]
    exists = ids < blocks
    if L.is_flat:
        places = ids[:, None] * L.block_len + within
        return ids, exists, places, exists[:, None]
    else:
        per_row = tl.cdiv(length, L.block_len)
        if L.is_by_columns:
            # Neighbours in memory go to one program.
            programs = tl.cdiv(inner, L.tile)
            column = tl.program_id(0) % programs * L.tile + tl.arange(0, L.tile)
            ids = tl.full(column.shape, tl.program_id(0) // programs, tl.int64)
            exists = column < inner
        else:
            column = tl.zeros(ids.shape, tl.int32)
        block, outer = ids % per_row, ids // per_row
        along = block[:, None] * L.block_len + within
        places = (outer[:, None] * length + along) * inner + column[:, None]
        stored = (outer * inner + column) * per_row + block
        return stored, exists, places, exists[:, None] & (along < length)


@triton.jit
def load_bits(pointers: tensor, mask: tensor) -> tensor:
    values = tl.load(pointers, mask, 0)
    if values.dtype == tl.int16:  # bfloat16
        return values.to(tl.int32) << 16
    else:
        return as_bits(values.to(tl.float32))


@triton.jit
def store_bits(pointers: tensor, bits: tensor, mask: tensor) -> None:
    if pointers.dtype.element_ty == tl.int16:
        tl.store(pointers, ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to(tl.int16), mask)
    else:
        tl.store(pointers, as_floats(bits).to(pointers.dtype.element_ty), mask)


@triton.jit
def binade_of(magnitudes: tensor, T: constexpr) -> tensor:
    """The power of two under each, as bits, or the type's smallest normal number."""
    return tl.maximum(as_bits(magnitudes) & EXPONENT, (127 + T.min_exponent) << 23)


@triton.jit
def nearest(magnitudes: tensor, T: constexpr) -> tensor:
    """Adding a number whose last bit is the type's step has the adder round, with ties to even."""
    magnitudes = tl.minimum(magnitudes, T.max)
    large = as_floats(binade_of(magnitudes, T) + ((23 - T.mantissa_bits) << 23))
    return magnitudes + large - large


@triton.jit
def mix(counter: tensor) -> tensor:
    """SplitMix64."""
    z = (counter + 1) * 0x9E3779B97F4A7C15
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9
    z = (z ^ z >> 27) * 0x94D049BB133111EB
    return z ^ z >> 31


@triton.jit
def noise_of(seed: tensor, first: tensor, L: constexpr) -> tensor:
    """16 bits for each value of the blocks whose positions start at `first`."""
    start = (mix(tl.load(seed).to(tl.uint64)) << 1) + first.to(tl.uint64)
    counter = start[:, None] + tl.arange(0, L.block_len).to(tl.uint64)[None, :]
    epoch = (start >> 33)[:, None]
    key = tl.where(counter >> 33 == epoch, mix(epoch), mix((epoch + 1) & 0x7FFFFFFF))
    bits = (counter >> 1).to(tl.uint32) * 0x9E3779B9
    bits = (bits ^ bits >> 16 ^ key.to(tl.uint32)) * 0x21F0AAAD
    bits = (bits ^ bits >> 15) * 0x735A2D97
    bits = bits ^ bits >> 15
    return (tl.where(counter & 1 == 0, bits, bits >> 16) & 0xFFFF).to(tl.float32)


@triton.jit
def directed(scaled: tensor, bits: tensor, noise: tensor, C: constexpr) -> tensor:
    """Rounds magnitudes in any other way than `nearest`. `bits` are the values' own."""
    E: constexpr = C.element
    scaled = tl.minimum(scaled, E.max)
    step = binade_of(scaled, E) - (E.mantissa_bits << 23)
    steps = scaled * as_floats((254 << 23) - step)
    whole = tl.floor(steps)
    fraction = steps - whole
    if C.rounding == "stochastic":
        whole += (fraction * 65536 >= 65535.5 - noise).to(tl.float32)
    elif C.rounding == "ties-away":
        whole += (fraction >= 0.5).to(tl.float32)
    elif C.rounding == "ties-toward-zero":
        whole += (fraction > 0.5).to(tl.float32)
    elif C.rounding != "toward-zero":
        # A quotient may have underflowed.
        is_inexact = (fraction > 0) | (steps == 0) & (bits & MAGNITUDE != 0)
        whole += (is_inexact & ((bits < 0) == (C.rounding == "down"))).to(tl.float32)
    return whole * as_floats(step)


@triton.jit
def code_of(magnitudes: tensor, T: constexpr) -> tensor:
    """Moved to float32's smallest exponents, a number has the type's fields."""
    return as_bits(magnitudes * 2.0**-T.min_exponent * SMALLEST_NORMAL) >> (23 - T.mantissa_bits)


@triton.jit
def value_of(codes: tensor, T: constexpr) -> tensor:
    is_negative = codes >= T.sign_bit
    magnitudes = codes & (T.sign_bit - 1)
    if T.is_integer:
        magnitudes = tl.where(is_negative, 2 * T.sign_bit - codes, codes)
    values = as_floats(magnitudes << (23 - T.mantissa_bits)) * 2.0**126 * 2.0**T.min_exponent
    if T.has_nan:
        is_infinite = (magnitudes == T.max_code + 1) & T.has_infinity
        special = as_floats(tl.where(is_infinite, EXPONENT, NAN))
        values = tl.where(magnitudes > T.max_code, special, values)
    return as_floats(as_bits(values) | is_negative.to(tl.int32) << 31)


@triton.jit
def pairwise_sum(terms: tensor, L: constexpr) -> tensor:
    for _ in tl.static_range(tl.constexpr(L.halvings)):
        left, right = tl.split(terms.reshape(L.tile, terms.shape[1] // 2, 2))
        terms = left + right
    return terms.reshape(L.tile)


@triton.jit
def mx_exponent(magnitudes: tensor, amax: tensor, C: constexpr, L: constexpr) -> tensor:
    E: constexpr = C.element
    is_subnormal = amax < 1 << 23
    amax = tl.where(is_subnormal, as_bits(as_floats(amax) * 2.0**24), amax)
    floor = (amax >> 23) - tl.where(is_subnormal, 151, 127) - E.max_exponent
    if C.searches:
        scaled = magnitudes * power_of_two(-tl.maximum(floor, -127))[:, None]
        fine = scaled - nearest(scaled, E)
        coarse = scaled - 2 * nearest(scaled * 0.5, E)
        doubles = pairwise_sum((fine - coarse) * (fine + coarse), L) > 0
    else:
        doubles = amax & 0x7FFFFF >= C.threshold
    return tl.minimum(tl.maximum(floor + doubles.to(tl.int32), -127), 127)


@triton.jit
def nvfp4_error(
    magnitudes: tensor, code: tensor, factor: tensor, C: constexpr, L: constexpr
) -> tensor:
    E: constexpr = C.element
    S: constexpr = C.scale
    scale = value_of(code, S)
    scaled = tl.div_rn(magnitudes, (scale * factor)[:, None])
    error = scaled - nearest(scaled, E)
    return pairwise_sum(error * error, L) * (scale * scale)


@triton.jit
def nvfp4_code(
    magnitudes: tensor, amax: tensor, factor: tensor, C: constexpr, L: constexpr
) -> tensor:
    S: constexpr = C.scale
    wanted = tl.where(amax == 0, 1.0, tl.div_rn(as_floats(amax), C.element.max * factor))
    usual = tl.maximum(code_of(nearest(wanted, S), S), 1)
    best = usual
    if C.searches:
        least = nvfp4_error(magnitudes, usual, factor, C, L)
        for offset in range(-2, 7):
            code = tl.minimum(tl.maximum(usual + offset, 1), S.max_code)
            error = nvfp4_error(magnitudes, code, factor, C, L)
            best, least = tl.where(error < least, code, best), tl.where(error < least, error, least)
    return best


@triton.jit
def byte_places(ids: tensor, C: constexpr, L: constexpr) -> tensor:
    """Where each run of codes that fills whole bytes starts."""
    runs: constexpr = L.block_len // C.run_len
    return (ids[:, None] * runs + tl.arange(0, runs)[None, :]) * C.run_bytes


@triton.jit(do_not_specialize=["blocks", "per_factor", "position"])
def quantize(
    values: tensor, out: tensor, scales: tensor, factors: tensor, seed: tensor, blocks: tensor,
    per_factor: tensor, position: tensor, length: tensor, inner: tensor, C: constexpr, L: constexpr,
) -> None:  # fmt: skip
    """Writes the planes `out` and `scales`, or without `scales` the rounded values."""
    E: constexpr = C.element
    S: constexpr = C.scale
    ids, exists, places, mask = locate(blocks, length, inner, L)
    bits = load_bits(values + places, mask)
    magnitudes = as_floats(bits & MAGNITUDE)
    amax = tl.max(bits & MAGNITUDE, 1)
    if C.is_mx:
        exponent = mx_exponent(magnitudes, amax, C, L)
        code, multiplier = exponent + 127, power_of_two(exponent)
        scaled = magnitudes * power_of_two(-exponent)[:, None]
    else:
        factor = tl.load(factors + (ids // per_factor if L.has_factors else 0 * ids), exists, 1.0)
        code = nvfp4_code(magnitudes, amax, factor, C, L)
        multiplier = value_of(code, S) * factor
        scaled = tl.div_rn(magnitudes, multiplier[:, None])
        if L.divides:
            multiplier = tl.div_rn(value_of(code, S), tl.div_rn(1.0, factor))

    if C.rounding == "ties-to-even":
        rounded = nearest(scaled, E)
    elif C.rounding == "stochastic":
        rounded = directed(scaled, bits, noise_of(seed, position + ids * L.block_len, L), C)
    else:
        rounded = directed(scaled, bits, 0.0, C)
    sign = bits & ~MAGNITUDE
    if E.is_integer:
        sign = tl.where(rounded == 0, 0, sign)

    is_finite = amax < EXPONENT
    if scales is None:
        product = as_bits(rounded * multiplier[:, None]) | sign
        store_bits(out + places, tl.where(is_finite[:, None], product, NAN), mask)
    else:
        tl.store(scales + ids, tl.where(is_finite, code, S.max_code + 1), exists)
        codes = code_of(rounded, E)
        negated = 256 - codes if E.is_integer else codes | E.sign_bit
        codes = tl.where(is_finite[:, None], tl.where(sign == 0, codes, negated), 0)
        codes = codes.reshape(L.tile, L.block_len // C.run_len, C.run_len)
        runs = tl.sum(codes << tl.arange(0, C.run_len) * E.bits, 2)
        # One store of neighbouring bytes is twice as fast as one for each byte of a run.
        byte = tl.arange(0, C.run_bytes + C.run_bytes // 3)[None, None, :]
        pointers = out + byte_places(ids, C, L)[:, :, None] + byte
        is_stored = exists[:, None, None] & (byte < C.run_bytes)
        tl.store(pointers, runs[:, :, None] >> 8 * byte & 255, is_stored)


@triton.jit(do_not_specialize=["blocks", "per_factor"])
def dequantize(
    elements: tensor, scales: tensor, factors: tensor, out: tensor, blocks: tensor,
    per_factor: tensor, length: tensor, C: constexpr, L: constexpr,
) -> None:  # fmt: skip
    """`factors` has a multiplier and a divisor for every `per_factor` blocks."""
    E: constexpr = C.element
    S: constexpr = C.scale
    ids, exists, places, mask = locate(blocks, length, 1, L)
    starts = byte_places(ids, C, L)
    runs = tl.zeros(starts.shape, tl.int32)
    for byte in tl.static_range(tl.constexpr(C.run_bytes)):
        pointers = elements + starts + byte
        runs |= tl.load(pointers, exists[:, None], 0).to(tl.int32) << 8 * byte
    codes = runs[:, :, None] >> tl.arange(0, C.run_len) * E.bits
    codes = codes.reshape(L.tile, L.block_len) & (2 * E.sign_bit - 1)

    code = tl.load(scales + ids, exists, 0).to(tl.int32)
    if C.is_mx:
        multiplier = tl.where(code == 255, float("nan"), power_of_two(code - 127))
    else:
        pair = factors + 2 * (ids // per_factor if L.has_factors else 0 * ids)
        multiplier = value_of(code, S) * tl.load(pair, exists, 1.0)
        multiplier = tl.div_rn(multiplier, tl.load(pair + 1, exists, 1.0))
    product = as_bits(value_of(codes, E) * multiplier[:, None])
    store_bits(out + places, tl.where(product & MAGNITUDE > EXPONENT, NAN, product), mask)


@triton.jit
def finite_amax(values: tensor, amax: tensor, count: tensor, TILE: constexpr) -> None:
    """Raises the bits in `amax` to those of the largest finite magnitude."""
    places = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    magnitudes = load_bits(values + places, places < count) & MAGNITUDE
    tl.atomic_max(amax, tl.max(tl.where(magnitudes < EXPONENT, magnitudes, 0)), sem="relaxed")
