// Convolution for VC4CL. A panel is one vector of 16 outputs, and a work-item sums one pixel of
// it: as in gemm_videocore.cl, kernels that hold many vectors are miscompiled.

// One work-item for each (pixel, panel, group).
kernel void convolve(CONVOLUTION_PARAMETERS)
{
    const int pixel = get_global_id(0), output = get_global_id(1) * WIDTH, group = get_global_id(2);
    if (pixel >= pixels)
        return;
    LOCATE_WINDOW(pixel);
    const int depth = window_height * window_width * inputs;
    weights += (group * CEILING(outputs, WIDTH) * WIDTH + output) * (depth + 1);

    vector sum = LOAD(weights);
    ROLLED for (int u = first_u; u < end_u; u++)
        ROLLED for (int v = first_v; v < end_v; v++) {
            global const real *a = x + TAP(u, v) + group * inputs;
            global const real *b = weights + ((u * window_width + v) * inputs + 1) * WIDTH;
            ROLLED for (int input = 0; input < inputs; input++, b += WIDTH)
                sum += a[input] * LOAD(b);
        }
    FINISH(sum, pixel, group * outputs + output, outputs - output);
}
