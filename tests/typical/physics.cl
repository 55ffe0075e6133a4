typedef struct { float2 position, velocity; } Particle;
typedef struct { int count; float dt; } Settings;

#define MUL(a, b) (float2)((a).x * (b).x - (a).y * (b).y, (a).x * (b).y + (a).y * (b).x)

// One radix-2 pass of a Stockham transform.
__kernel void fft_butterfly(__global const float2 *x, __global float2 *y, int p)
{
    int i = get_global_id(0), half_n = get_global_size(0);
    int k = i & (p - 1);
    x += i;
    y += ((i - k) << 1) + k;
    float angle = -M_PI_F * k / p;
    float2 twiddle = (float2)(native_cos(angle), native_sin(angle));
    float2 even = x[0], odd = x[half_n];
    odd = MUL(odd, twiddle);
    y[0] = even + odd;
    y[p] = even - odd;
}

kernel void nbody_tiled(global const float4 *at, global float4 *speed, global float4 *moved,
                        local float4 *cache, float dt)
{
    const int me = get_global_id(0), lane = get_local_id(0), lanes = get_local_size(0);
    const float4 here = at[me];
    float3 pull = 0;
    for (int tile = 0; tile < get_num_groups(0); tile++) {
        cache[lane] = at[tile * lanes + lane];
        barrier(CLK_LOCAL_MEM_FENCE);
        for (int j = 0; j < lanes; j++) {
            float3 d = cache[j].xyz - here.xyz;
            float inverse = rsqrt(dot(d, d) + 0.01f);
            pull += cache[j].w * inverse * inverse * inverse * d;
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    speed[me] += (float4)(dt * pull, 0);
    moved[me] = here + dt * (float4)(speed[me].xyz, 0);
}

kernel void particles(global Particle *all, Settings settings)
{
    if (get_global_id(0) >= settings.count) return;
    global Particle *one = &all[get_global_id(0)];
    one->velocity -= settings.dt * one->position;
    one->position += settings.dt * one->velocity;
}
