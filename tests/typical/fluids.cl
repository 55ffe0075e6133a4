// One step of a D3Q19 lattice Boltzmann solver: flow in a channel through a porous medium.
//
// Each direction has an array of its own. The channel is periodic in x and z, and has a fixed
// floor at y = 0 and a moving lid at y = ny - 1. Turbulence follows Smagorinsky's model.

#define Q 19
#define CELL(x, y, z) (((z) * ny + (y)) * nx + (x))
#define AT(q, x, y, z) ((size_t)(q) * cells + CELL(x, y, z))
#define W0 (1.0f / 3)
#define W1 (1.0f / 18)
#define W2 (1.0f / 36)

constant int OPPOSITE[Q] = {0, 2, 1, 4, 3, 6, 5, 8, 7, 10, 9, 12, 11, 14, 13, 16, 15, 18, 17};

typedef struct { float xx, yy, zz, xy, xz, yz; } Stress;

inline int previous(int i, int n) { return i == 0 ? n - 1 : i - 1; }
inline int following(int i, int n) { return (i + 1) % n; }

float equilibrium(float weight, float density, float along, float squared)
{
    return weight * density * (1 + 3 * along + 4.5f * along * along - 1.5f * squared);
}

float3 momentum(const float *f)
{
    float3 m;
    m.x = f[1] - f[2] + f[7] - f[8] + f[9] - f[10] + f[11] - f[12] + f[13] - f[14];
    m.y = f[3] - f[4] + f[7] - f[8] - f[9] + f[10] + f[15] - f[16] + f[17] - f[18];
    m.z = f[5] - f[6] + f[11] - f[12] - f[13] + f[14] + f[15] - f[16] - f[17] + f[18];
    return m;
}

Stress stress_of(const float *d)
{
    Stress s;
    s.xx = d[1] + d[2] + d[7] + d[8] + d[9] + d[10] + d[11] + d[12] + d[13] + d[14];
    s.yy = d[3] + d[4] + d[7] + d[8] + d[9] + d[10] + d[15] + d[16] + d[17] + d[18];
    s.zz = d[5] + d[6] + d[11] + d[12] + d[13] + d[14] + d[15] + d[16] + d[17] + d[18];
    s.xy = d[7] + d[8] - d[9] - d[10];
    s.xz = d[11] + d[12] - d[13] - d[14];
    s.yz = d[15] + d[16] - d[17] - d[18];
    return s;
}

float relaxation(Stress s, float density, float viscosity, float smagorinsky)
{
    const float diagonal = s.xx * s.xx + s.yy * s.yy + s.zz * s.zz;
    const float shear = s.xy * s.xy + s.xz * s.xz + s.yz * s.yz;
    const float strain = sqrt(2 * (diagonal + 2 * shear));
    const float tau = 3 * viscosity + 0.5f;
    const float eddies = 18 * smagorinsky * smagorinsky * strain / density;
    return 2 / (tau + sqrt(tau * tau + eddies));
}

void store_group_maximum(float mine, local float *scratch, global float *maxima)
{
    const int lanes = get_local_size(0) * get_local_size(1) * get_local_size(2);
    const int row = get_local_id(2) * get_local_size(1) + get_local_id(1);
    const int lane = row * get_local_size(0) + get_local_id(0);
    scratch[lane] = mine;
    for (int apart = lanes / 2; apart > 0; apart >>= 1) {
        barrier(CLK_LOCAL_MEM_FENCE);
        if (lane < apart)
            scratch[lane] = fmax(scratch[lane], scratch[lane + apart]);
    }
    if (lane == 0) {
        const size_t line = get_group_id(2) * get_num_groups(1) + get_group_id(1);
        maxima[line * get_num_groups(0) + get_group_id(0)] = scratch[0];
    }
}

kernel void lattice_boltzmann(global const float *restrict src, global float *restrict dst,
                              global const float *solidity, global const float *lid,
                              global float *flow, global float *fastest, local float *scratch,
                              int nx, int ny, int nz, float viscosity, float force)
{
    const int x = get_global_id(0);
    const int y = get_global_id(1);
    const int z = get_global_id(2);
    const size_t cells = (size_t)nx * ny * nz;
    float speed = 0;

    if (x < nx && y < ny && z < nz) {
        const int west = previous(x, nx), east = following(x, nx);
        const int below = previous(z, nz), above = following(z, nz);
        float f[Q], settled[Q], excess[Q];

        // Stream: pull each direction from the neighbour that it comes from.
        f[0] = src[AT(0, x, y, z)];
        f[1] = src[AT(1, west, y, z)];
        f[2] = src[AT(2, east, y, z)];
        f[5] = src[AT(5, x, y, below)];
        f[6] = src[AT(6, x, y, above)];
        f[11] = src[AT(11, west, y, below)];
        f[12] = src[AT(12, east, y, above)];
        f[13] = src[AT(13, west, y, above)];
        f[14] = src[AT(14, east, y, below)];

        // What would come out of a wall bounces back instead.
        if (y > 0) {
            f[3] = src[AT(3, x, y - 1, z)];
            f[7] = src[AT(7, west, y - 1, z)];
            f[10] = src[AT(10, east, y - 1, z)];
            f[15] = src[AT(15, x, y - 1, below)];
            f[17] = src[AT(17, x, y - 1, above)];
        } else {
            f[3] = src[AT(4, x, y, z)];
            f[7] = src[AT(8, x, y, z)];
            f[10] = src[AT(9, x, y, z)];
            f[15] = src[AT(16, x, y, z)];
            f[17] = src[AT(18, x, y, z)];
        }
        if (y < ny - 1) {
            f[4] = src[AT(4, x, y + 1, z)];
            f[8] = src[AT(8, east, y + 1, z)];
            f[9] = src[AT(9, west, y + 1, z)];
            f[16] = src[AT(16, x, y + 1, above)];
            f[18] = src[AT(18, x, y + 1, below)];
        } else {
            const float2 drag = 6 * W2 * vload2(z * nx + x, lid);
            f[4] = src[AT(3, x, y, z)];
            f[8] = src[AT(7, x, y, z)] - drag.x;
            f[9] = src[AT(10, x, y, z)] + drag.x;
            f[16] = src[AT(15, x, y, z)] - drag.y;
            f[18] = src[AT(17, x, y, z)] + drag.y;
        }

        // The moments give the state that the cell would settle into.
        float density = 0;
        for (int q = 0; q < Q; q++)
            density += f[q];
        float3 u = momentum(f) / density;
        u.x += force * (3 * viscosity + 0.5f) / density;
        const float squared = dot(u, u);
        speed = sqrt(squared);

        settled[0] = equilibrium(W0, density, 0.0f, squared);
        settled[1] = equilibrium(W1, density, u.x, squared);
        settled[2] = equilibrium(W1, density, -u.x, squared);
        settled[3] = equilibrium(W1, density, u.y, squared);
        settled[4] = equilibrium(W1, density, -u.y, squared);
        settled[5] = equilibrium(W1, density, u.z, squared);
        settled[6] = equilibrium(W1, density, -u.z, squared);
        settled[7] = equilibrium(W2, density, u.x + u.y, squared);
        settled[8] = equilibrium(W2, density, -u.x - u.y, squared);
        settled[9] = equilibrium(W2, density, u.x - u.y, squared);
        settled[10] = equilibrium(W2, density, -u.x + u.y, squared);
        settled[11] = equilibrium(W2, density, u.x + u.z, squared);
        settled[12] = equilibrium(W2, density, -u.x - u.z, squared);
        settled[13] = equilibrium(W2, density, u.x - u.z, squared);
        settled[14] = equilibrium(W2, density, -u.x + u.z, squared);
        settled[15] = equilibrium(W2, density, u.y + u.z, squared);
        settled[16] = equilibrium(W2, density, -u.y - u.z, squared);
        settled[17] = equilibrium(W2, density, u.y - u.z, squared);
        settled[18] = equilibrium(W2, density, -u.y + u.z, squared);

        // Collide.
        for (int q = 0; q < Q; q++)
            excess[q] = f[q] - settled[q];
        const float rate = relaxation(stress_of(excess), density, viscosity, 0.17f);

        // The medium is smoothed, and reflects its share of each direction.
        float solid = 0;
        for (int dz = -1; dz <= 1; dz++) {
            for (int dy = -1; dy <= 1; dy++) {
                const int row = clamp(y + dy, 0, ny - 1);
                const int layer = (z + dz + nz) % nz;
                solid += solidity[CELL(west, row, layer)];
                solid += solidity[CELL(x, row, layer)];
                solid += solidity[CELL(east, row, layer)];
            }
        }
        solid = clamp(solid / 27, 0.0f, 1.0f);
        for (int q = 0; q < Q; q++)
            settled[q] = mix(f[q] - rate * excess[q], f[OPPOSITE[q]], solid);

        dst[AT(0, x, y, z)] = settled[0];
        dst[AT(1, x, y, z)] = settled[1];
        dst[AT(2, x, y, z)] = settled[2];
        dst[AT(3, x, y, z)] = settled[3];
        dst[AT(4, x, y, z)] = settled[4];
        dst[AT(5, x, y, z)] = settled[5];
        dst[AT(6, x, y, z)] = settled[6];
        dst[AT(7, x, y, z)] = settled[7];
        dst[AT(8, x, y, z)] = settled[8];
        dst[AT(9, x, y, z)] = settled[9];
        dst[AT(10, x, y, z)] = settled[10];
        dst[AT(11, x, y, z)] = settled[11];
        dst[AT(12, x, y, z)] = settled[12];
        dst[AT(13, x, y, z)] = settled[13];
        dst[AT(14, x, y, z)] = settled[14];
        dst[AT(15, x, y, z)] = settled[15];
        dst[AT(16, x, y, z)] = settled[16];
        dst[AT(17, x, y, z)] = settled[17];
        dst[AT(18, x, y, z)] = settled[18];
        vstore4((float4)((1 - solid) * u, density), CELL(x, y, z), flow);
    }
    store_group_maximum(speed, scratch, fastest);
}
