// How a kernel reads the operands of a generated expression. master/ops/tensor/codegen.py defines:
//
//     LANES        how many elements are evaluated at once: WIDTH or 1
//     OPERANDS     the parameters that the expression needs, each followed by a comma
//     EVALUATE     statements that declare `value`, of type RESULT, which has LANES of ELEMENT
//     OTHER_TYPES  a DEFINE_ACCESS for each type that is used beside `real`
//
// An operand has a step of its own along each of four axes, so it may be broadcast, sliced or
// permuted. EVALUATE needs the indices i0 to i3. Lanes run along axis 0, of which `count` are left.

#ifdef __clang__
#pragma clang diagnostic ignored "-Wall"  // code that suits every type has tests that some always pass
#endif

#define STEPS(name) int name##_start, int name##_0, int name##_1, int name##_2, int name##_3
#define AT(name)                                                                                \
    (name + (name##_start + i3 * name##_3 + i2 * name##_2 + i1 * name##_1 + i0 * name##_0))

// The distance to a table's entry. A negative index counts from the end, and a wild one is harmless.
#define PICK(name, index)                                                                       \
    (clamp((index) < 0 ? (index) + name##_length : (index), 0, name##_length - 1) * name##_step)

#if LANES == 1
#define READ(type, name, distance) AT(name)[distance]
#define WRITE(value, name) (*AT(name) = (value))
#else
#define READ(type, name, distance) JOIN(load_, type)(AT(name) + (distance), name##_0, count)
#define WRITE(value, name) JOIN(store_, ELEMENT)(value, AT(name), name##_0, count)

#if PRECISION == 64
#define load_double load_lanes
#define store_double store_lanes
#else
#define load_float load_lanes
#define store_float store_lanes
#endif

// As load_lanes and store_lanes.
#define DEFINE_ACCESS(type)                                                                     \
    INLINE JOIN(type, WIDTH) load_##type(global const type *source, int step, int count)        \
    {                                                                                           \
        if (step == 1 && count >= WIDTH)                                                        \
            return LOAD(source);                                                                \
        if (step == 0)                                                                          \
            return (JOIN(type, WIDTH))(*source);                                                \
        type lanes[WIDTH];                                                                      \
        ROLLED for (int lane = 0; lane < WIDTH; lane++)                                         \
            lanes[lane] = lane < count ? source[lane * step] : 0;                               \
        return LOAD(lanes);                                                                     \
    }                                                                                           \
    INLINE void store_##type(JOIN(type, WIDTH) value, global type *target, int step, int count) \
    {                                                                                           \
        if (step == 1 && count >= WIDTH) {                                                      \
            STORE_ANY(value, target);                                                           \
            return;                                                                             \
        }                                                                                       \
        type lanes[WIDTH];                                                                      \
        STORE_ANY(value, lanes);                                                                \
        ROLLED for (int lane = 0; lane < LESSER(count, WIDTH); lane++)                          \
            target[lane * step] = lanes[lane];                                                  \
    }

OTHER_TYPES
#endif

#ifdef HAS_INTEGER_POWER
// It wraps round as NumPy's does. With a negative exponent, it is cut to a whole number.
INLINE long integer_power(long base, ulong exponent, int is_negative)
{
    if (is_negative && base != 1 && base != -1)
        return 0;
    ulong power = 1, square = base;
    for (ulong bits = exponent; bits; bits >>= 1, square *= square)
        power *= bits & 1 ? square : 1;
    return power;
}
#endif

#ifdef HAS_FLOORED_QUOTIENT
// floor(a / b) would be one too large where the division rounds up to a whole number: 1 // 0.1 is 9.
INLINE real floored_quotient(real a, real b)
{
    if (b == 0)
        return a / b;
    const real rest = fmod(a, b);
    const real quotient = (a - rest) / b - (rest != 0 && (rest < 0) != (b < 0));
    const real whole = floor(quotient);
    return quotient == 0 ? copysign((real)0, a / b) : whole + (quotient - whole > 0.5f);
}
#endif

#ifdef HAS_HALF
// Every device can convert half floats, though few can compute with them.
INLINE float from_half(ushort bits)
{
    return vload_half(0, (const private half *)&bits);
}

INLINE ushort to_half(real value)
{
    ushort bits;
    vstore_half_rte(value, 0, (private half *)&bits);
    return bits;
}
#endif
