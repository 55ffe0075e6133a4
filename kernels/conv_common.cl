// Convolution as an implicit matrix product. For each group, the rows of A are the output pixels'
// windows, read where they lie, and B is the filters, packed in panels of `panel` outputs:
//
//                   panel
//               +-----------+
//               |   bias    |     weights[((group * panels + n) * (depth + 1) + 1 + p) * panel + j]
//       depth   | p = 0     |         = filter n * panel + j of the group, at
//               | p = 1 ... |           p = (u * window_width + v) * inputs + input channel
//               +-----------+
//
// `inputs` and `outputs` count one group's channels. Panels are padded with zeros, and the last
// is followed by zeros for a row of taps, which stand in for the padding around an image.

#define CONVOLUTION_PARAMETERS                                                                  \
    IMAGE_PARAMETERS, global const real *restrict weights, int pixels, int groups, int inputs,  \
        int outputs, WINDOW_PARAMETERS, RESULT_PARAMETERS
