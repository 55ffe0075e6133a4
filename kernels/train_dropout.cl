// Dropout.

typedef JOIN(uint, WIDTH) words;
#define AS_REALS JOIN(convert_, JOIN(SCALAR, WIDTH))
constant uint LANE_NUMBERS[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

// The finaliser of MurmurHash3.
#define MIX(word)                                                                               \
    word = (word ^ word >> 16) * 0x85ebca6bu;                                                   \
    word = (word ^ word >> 13) * 0xc2b2ae35u;                                                   \
    word ^= word >> 16

// An element's fate depends only on the step's key, the layer, its sample's slot in the whole batch
// and its place in the sample. So it is the same on any device, and in the backward pass. The table
// is (samples, elements). Of 2^24 elements, `dropped` are.
kernel void drop_out(global const real *x, int x_start, global real *y, uint key, uint layer,
                     int first_slot, real dropped, real scale, TABLE_PARAMETERS)
{
    EACH_ROW(sample) {
        uint own = key + layer * 0x9e3779b9u;
        MIX(own);
        own += first_slot + sample;
        MIX(own);
        EACH_VECTOR(at) {
            words draw = (LOAD(LANE_NUMBERS) + (uint)at) * 0x9e3779b9u ^ own;
            MIX(draw);
            const vector value = load_lanes(x + x_start + sample * columns + at, 1, columns - at);
            store_lanes(AS_REALS(draw >> 8) < dropped ? 0 : value * scale,
                        y + sample * columns + at, 1, columns - at);
        }
    }
}
