"""A stable sort of one program's keys, in its registers.

Every ``LANES`` threads share one line, and each holds ``DEPTH`` of its keys. A line comes in
striped, so that its loads coalesce, and goes out blocked. With 4 lanes and a depth of 2:

                 striped     blocked
    register 0   0 1 2 3     0 2 4 6
    register 1   4 5 6 7     1 3 5 7

A bitonic network sorts bare words, which takes a third of the instructions that keys with indices
do. A word is one digit of a key above the key's position, so each run of the network is one pass of
a least-significant-digit radix sort. A 32-bit key takes two.
"""

import triton
import triton.language as tl
from triton.language import tensor

from cmtp2_ext.backends.triton.primitives import broadcast_to_registers, get_register_index

WARP = tl.constexpr(32)
WORD_BITS = tl.constexpr(30)
WORD_MASK = tl.constexpr(2**WORD_BITS.value - 1)
MIN_NORMAL = tl.constexpr(1 << 23)  # Words from here on are the bits of positive, finite floats.


@triton.jit
def _merge_within_threads(x: tensor, THREADS: tl.constexpr, STEPS: tl.constexpr) -> tensor:
    """Run the last steps of an ascending bitonic merge, whose partners are in one thread."""
    for step in tl.static_range(STEPS - 1, -1, -1):
        x = tl.reshape(x, (x.shape[0] // (2 * (THREADS << step)), 2, THREADS << step))
        first, second = tl.split(tl.permute(x, (0, 2, 1)))
        x = tl.join(tl.minimum(first, second), tl.maximum(first, second))
        x = tl.ravel(tl.permute(x, (0, 2, 1)))
    return x


@triton.jit
def _set_sign(x: tensor, is_negative: tensor) -> tensor:
    """Give each thread's entries one sign. The minimum of negated entries is their maximum."""
    sign = tl.where(is_negative, -1.0, 1.0)
    return tl.abs(x) * broadcast_to_registers(sign, x.shape[0] // sign.shape[0])


@triton.jit
def _exchange_between_threads(
    x: tensor, takes_greater: tensor, gap: tensor, IS_WITHIN_WARP: tl.constexpr
) -> tensor:
    """Run one step of a bitonic merge. Partners have opposite signs, so both take a maximum.

    The result's sign is arbitrary.
    """
    THREADS: tl.constexpr = takes_greater.shape[0]
    DEPTH: tl.constexpr = x.shape[0] // THREADS
    x = _set_sign(x, takes_greater)
    if IS_WITHIN_WARP:  # On this shape a gather is a shuffle. On a flat one it uses shared memory.
        SHAPE: tl.constexpr = (DEPTH, THREADS // WARP, WARP)
        index = tl.broadcast_to(tl.arange(0, WARP)[None, None, :] ^ gap, SHAPE)
        partner = tl.ravel(tl.gather(tl.reshape(x, SHAPE), index, 2))
    else:
        thread = broadcast_to_registers(tl.arange(0, THREADS) ^ gap, DEPTH)
        partner = tl.gather(x, get_register_index(DEPTH, THREADS) * THREADS + thread, 0)
    return tl.maximum(x * -1.0, partner)


@triton.jit
def sort_words(words: tensor, DEPTH: tl.constexpr, LANES: tl.constexpr) -> tensor:
    """Sort each line of int32 words in [0, 2**WORD_BITS)."""
    THREADS: tl.constexpr = words.shape[0] // DEPTH
    STEPS: tl.constexpr = DEPTH.bit_length() - 1
    x = (words + MIN_NORMAL).to(tl.float32, bitcast=True)
    for steps in tl.static_range(1, STEPS):
        sign = tl.where(get_register_index(DEPTH, THREADS) >> steps & 1 != 0, -1.0, 1.0)
        x = _merge_within_threads(x * sign, THREADS, steps) * sign
    # These loops stay loops. Unrolled, they take ten times as long to compile.
    lane, span = tl.arange(0, THREADS) % LANES, 1
    while span <= LANES:
        descending, gap = lane & span != 0, span // 2
        if LANES > WARP:
            while gap >= WARP:
                x = _exchange_between_threads(x, (lane & gap != 0) != descending, gap, False)
                gap //= 2
        while gap > 0:
            x = _exchange_between_threads(x, (lane & gap != 0) != descending, gap, True)
            gap //= 2
        x = _merge_within_threads(_set_sign(x, descending), THREADS, STEPS)
        span *= 2
    return x.to(tl.int32, bitcast=True) - MIN_NORMAL


@triton.jit
def _gather_in_line(
    x: tensor, position: tensor, IS_STRIPED: tl.constexpr, DEPTH: tl.constexpr, LANES: tl.constexpr
) -> tensor:
    """Return the entries at ``position`` of each thread's line."""
    THREADS: tl.constexpr = x.shape[0] // DEPTH
    if IS_STRIPED:
        index = (position & -LANES) * (THREADS // LANES) | position & LANES - 1
    else:
        index = (position & DEPTH - 1) * THREADS | position >> DEPTH.bit_length() - 1
    return tl.gather(x, index | broadcast_to_registers(tl.arange(0, THREADS) & -LANES, DEPTH), 0)


@triton.jit
def _get_position(
    IS_STRIPED: tl.constexpr, DEPTH: tl.constexpr, LANES: tl.constexpr, THREADS: tl.constexpr
) -> tensor:
    """Return each entry's position in its line."""
    lane = broadcast_to_registers(tl.arange(0, THREADS) % LANES, DEPTH)
    register = get_register_index(DEPTH, THREADS)
    return register * LANES + lane if IS_STRIPED else lane * DEPTH + register


@triton.jit
def _sort_by_digit(
    digits: tensor,
    payload: tensor,
    IS_STRIPED: tl.constexpr,
    DEPTH: tl.constexpr,
    LANES: tl.constexpr,
) -> tensor:
    """Return the payload in the stable order of the low bits of ``digits`` that fit in a word."""
    position = _get_position(IS_STRIPED, DEPTH, LANES, digits.shape[0] // DEPTH)
    words = digits.to(tl.int32) * (DEPTH * LANES) & WORD_MASK | position
    position = sort_words(words, DEPTH, LANES) & DEPTH * LANES - 1
    return _gather_in_line(payload, position, IS_STRIPED, DEPTH, LANES)


@triton.jit
def _argsort_by_digits(
    keys: tensor, KEY_BITS: tl.constexpr, DEPTH: tl.constexpr, LANES: tl.constexpr
) -> tensor:
    """Return the stable order of signed keys of ``KEY_BITS`` bits.

    A key's payload is the digits that remain, above its first position.
    """
    POSITION_MASK: tl.constexpr = DEPTH * LANES - 1
    POSITION_BITS: tl.constexpr = POSITION_MASK.bit_length()
    DIGIT_BITS: tl.constexpr = WORD_BITS - POSITION_BITS
    dtype: tl.constexpr = tl.uint32 if KEY_BITS - DIGIT_BITS + POSITION_BITS <= 32 else tl.uint64
    position = _get_position(True, DEPTH, LANES, keys.shape[0] // DEPTH)
    high_digits = (keys >> DIGIT_BITS) + 2 ** (KEY_BITS - DIGIT_BITS - 1)  # not negative
    payload = high_digits.to(dtype) << POSITION_BITS | position.to(dtype)
    payload = _sort_by_digit(keys, payload, True, DEPTH, LANES)
    for shift in range(POSITION_BITS, KEY_BITS - DIGIT_BITS + POSITION_BITS, DIGIT_BITS):
        payload = _sort_by_digit(payload >> shift, payload, False, DEPTH, LANES)
    return (payload & POSITION_MASK).to(tl.int32)


@triton.jit
def sort_tile(keys: tensor, DEPTH: tl.constexpr, LANES: tl.constexpr) -> tuple[tensor, tensor]:
    """Sort each line of int32 or int64 keys. Return the keys, and the positions that they had."""
    KEY_BITS: tl.constexpr = keys.dtype.primitive_bitwidth
    if KEY_BITS == 32:
        order = _argsort_by_digits(keys, KEY_BITS, DEPTH, LANES)
    else:  # The two leading digits nearly always decide the order.
        LAST: tl.constexpr = DEPTH * LANES - 1
        LEADING_BITS: tl.constexpr = 2 * (WORD_BITS - LAST.bit_length())
        order = _argsort_by_digits(keys >> KEY_BITS - LEADING_BITS, LEADING_BITS, DEPTH, LANES)
        ordered = _gather_in_line(keys, order, True, DEPTH, LANES)
        following = tl.minimum(_get_position(False, DEPTH, LANES, keys.shape[0] // DEPTH) + 1, LAST)
        if tl.max(ordered > _gather_in_line(ordered, following, False, DEPTH, LANES)) != 0:
            order = _argsort_by_digits(keys, KEY_BITS, DEPTH, LANES)
    return _gather_in_line(keys, order, True, DEPTH, LANES), order
