__constant int SOBEL[3][3] = {{-1, 0, 1}, {-2, 0, 2}, {-1, 0, 1}};

__kernel void blur(__global const uchar4 *src, __global uchar4 *dst, __constant float *weights,
                   int width, int height, int radius)
{
    int x = get_global_id(0), y = get_global_id(1);
    if (x >= width || y >= height) return;
    float4 sum = (float4)(0.0f);
    int tap = 0;
    for (int j = y - radius; j <= y + radius; j++) {
        for (int i = x - radius; i <= x + radius; i++, tap++) {
            if (i < 0 || j < 0 || i >= width || j >= height)
                continue;
            sum += weights[tap] * convert_float4(src[j * width + i]);
        }
    }
    dst[y * width + x] = convert_uchar4_sat(sum);
}

__kernel void sobel(__global const uchar *src, __global uchar *dst, uint width, uint height)
{
    uint x = get_global_id(0), y = get_global_id(1);
    if (x < 1 || y < 1 || x >= width - 1 || y >= height - 1) return;
    int gx = 0, gy = 0;
    #pragma unroll
    for (int j = 0; j < 3; j++)
        for (int i = 0; i < 3; i++) {
            int pixel = src[(y + j - 1) * width + (x + i - 1)];
            gx += SOBEL[j][i] * pixel;
            gy += SOBEL[i][j] * pixel;
        }
    dst[y * width + x] = min((abs(gx) + abs(gy)) / 4, 255u);
}

kernel void rgb_to_grey(global const uchar *rgb, global uchar *grey, int width, int step)
{
    int x = get_global_id(0), y = get_global_id(1);
    global const uchar *p = rgb + mad24(y, step, x * 3);
    grey[mad24(y, width, x)] = (77 * p[0] + 150 * p[1] + 29 * p[2]) >> 8;
}

int place(int2 at, int2 size) { return at.y * size.x + at.x; }

kernel void dilate_int2(global const ushort *src, global ushort *dst, int2 size)
{
    const int2 at = (int2)(get_global_id(0), get_global_id(1));
    if (any(at >= size)) return;
    ushort best = 0;
    for (int dy = -1; dy < 2; dy++)
        for (int dx = -1; dx < 2; dx++)
            best = max(best, src[place(clamp(at + (int2)(dx, dy), (int2)(0), size - 1), size)]);
    dst[place(at, size)] = best;
}

kernel void resize_nearest(global const uint *src, int sw, int sh, global uint *dst, int dw, int dh)
{
    int x = get_global_id(0), y = get_global_id(1);
    dst[y * dw + x] = src[(y * sh / dh) * sw + x * sw / dw];
}

kernel void resize_bilinear(global const float *src, int sw, int sh, global float *dst, int dw,
                            float scale)
{
    int x = get_global_id(0), y = get_global_id(1);
    float fx = x * scale, fy = y * scale;
    int x0 = (int)fx, y0 = (int)floor(fy);
    int x1 = min(x0 + 1, sw - 1), y1 = min(y0 + 1, sh - 1);
    float upper = mix(src[y0 * sw + x0], src[y0 * sw + x1], fx - x0);
    float lower = mix(src[y1 * sw + x0], src[y1 * sw + x1], fx - x0);
    dst[y * dw + x] = mix(upper, lower, fy - y0);
}

kernel void flip_and_map(global const uchar *src, global const uchar *table, global uchar *dst)
{
    size_t w = get_global_size(0), h = get_global_size(1);
    size_t x = get_global_id(0), y = get_global_id(1);
    dst[(h - 1 - y) * w + (w - 1 - x)] = table[src[y * w + x]];
}
