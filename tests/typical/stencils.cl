#define IDX(i, j, k) (((k) * ny + (j)) * nx + (i))
#define TILE 4

kernel void smooth_1d(global const float *u, global float *v, int n)
{
    int i = get_global_id(0);
    if (i == 0 || i == n - 1)
        v[i] = u[i];
    else if (i < n)
        v[i] = 0.25f * u[i - 1] + 0.5f * u[i] + 0.25f * u[i + 1];
}

// Launched over the interior, with a global offset.
kernel void jacobi_2d(global const float *u, global float *v, ulong pitch)
{
    const size_t at = get_global_id(1) * pitch + get_global_id(0);
    global const float *centre = u + at;
    v[at] = 0.25f * (centre[-1] + centre[1] + *(centre - pitch) + *(centre + pitch));
}

__kernel void laplace_3d(__global const float *u, __global float *v, int nx, int ny, int nz)
{
    int i = get_global_id(0), j = get_global_id(1), k = get_global_id(2);
    bool inside = i > 0 && i < nx - 1 && j > 0 && j < ny - 1 && k > 0 && k < nz - 1;
    if (!inside) {
        v[IDX(i, j, k)] = 0;
        return;
    }
    v[IDX(i, j, k)] = u[IDX(i - 1, j, k)] + u[IDX(i + 1, j, k)] + u[IDX(i, j - 1, k)]
                    + u[IDX(i, j + 1, k)] + u[IDX(i, j, k - 1)] + u[IDX(i, j, k + 1)]
                    - 6.0f * u[IDX(i, j, k)];
}

kernel void heat_flattened(global const float *u, global float *v, int w, int h, float rate)
{
    int id = get_global_id(0);
    if (id >= w * h) return;
    int row = id / w, col = id % w;
    float here = u[id];
    float west = col > 0 ? u[row * w + col - 1] : here;
    float east = col < w - 1 ? u[row * w + col + 1] : here;
    float north = row > 0 ? u[(row - 1) * w + col] : here;
    float south = row < h - 1 ? u[(row + 1) * w + col] : here;
    v[id] = here + rate * (west + east + north + south - 4 * here);
}

inline int wrap(int i, int n) { return (i + n) % n; }

kernel void life_periodic(global const uchar *cells, global uchar *next, int w, int h)
{
    const int x = get_global_id(0), y = get_global_id(1);
    int alive = 0;
    for (int dy = -1; dy <= 1; ++dy)
        for (int dx = -1; dx <= 1; ++dx) {
            if (dx == 0 && dy == 0) continue;
            alive += cells[wrap(y + dy, h) * w + wrap(x + dx, w)] & 1;
        }
    next[y * w + x] = alive == 3 || (alive == 2 && (cells[y * w + x] & 1));
}

static float sample(global const float *field, int x, int y, int w, int h)
{
    return field[clamp(y, 0, h - 1) * w + clamp(x, 0, w - 1)];
}

kernel void wave_clamped(global const float *u, global float *v, float c)
{
    const int x = get_global_id(0), y = get_global_id(1);
    const int w = get_global_size(0), h = get_global_size(1);
    float around = sample(u, x - 1, y, w, h) + sample(u, x + 1, y, w, h)
                 + sample(u, x, y - 1, w, h) + sample(u, x, y + 1, w, h);
    v[y * w + x] = (2 - 4 * c) * u[y * w + x] - v[y * w + x] + c * around;
}

kernel void tile_with_halo(global const float *u, global float *v, int w, int h)
{
    local float tile[TILE + 2][TILE + 2];
    const int lx = get_local_id(0), ly = get_local_id(1);
    const int left = get_group_id(0) * TILE - 1, top = get_group_id(1) * TILE - 1;
    for (int i = ly * TILE + lx; i < (TILE + 2) * (TILE + 2); i += TILE * TILE) {
        int ty = i / (TILE + 2), tx = i - ty * (TILE + 2);
        int gx = min(max(left + tx, 0), w - 1), gy = min(max(top + ty, 0), h - 1);
        tile[ty][tx] = u[gy * w + gx];
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    v[get_global_id(1) * w + get_global_id(0)] =
        tile[ly][lx + 1] + tile[ly + 2][lx + 1] + tile[ly + 1][lx] + tile[ly + 1][lx + 2];
}

kernel void red_black(global float *u, int w, int h, int colour)
{
    int y = get_global_id(1) + 1;
    int x = 2 * get_global_id(0) + 1 + ((y + colour) & 1);
    if (x < w - 1 && y < h - 1) {
        int i = y * w + x;
        u[i] += 1.5f * (0.25f * (u[i - 1] + u[i + 1] + u[i - w] + u[i + w]) - u[i]);
    }
}
