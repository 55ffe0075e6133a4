void order(global int *low, global int *high)
{
    const int a = *low, b = *high;
    *low = min(a, b);
    *high = max(a, b);
}

__kernel void bitonic_pairs(__global uint *keys, const uint stage, const uint pass)
{
    uint id = get_global_id(0);
    uint distance = 1 << (stage - pass);
    uint left = (id % distance) + (id / distance) * 2 * distance;
    uint right = left + distance;
    uint a = keys[left], b = keys[right];
    bool rising = ((id >> stage) & 1) == 0;
    keys[left] = rising ? min(a, b) : max(a, b);
    keys[right] = rising ? max(a, b) : min(a, b);
}

kernel void bitonic_xor(global const float *in, global float *out, int j, int k)
{
    int i = get_global_id(0), partner = i ^ j;
    float mine = in[i], theirs = in[partner];
    out[i] = ((i & k) == 0) == (i < partner) ? fmin(mine, theirs) : fmax(mine, theirs);
}

kernel void odd_even(global int *keys, int n, int phase)
{
    int i = 2 * get_global_id(0) + phase % 2;
    if (i + 1 < n) order(&keys[i], &keys[i + 1]);
}

kernel void rank_sort(global const int *in, global int *out)
{
    const int i = get_global_id(0), n = get_global_size(0), key = in[i];
    int rank = 0;
    for (int j = 0; j < n; j++) {
        int other = in[j];
        rank += other < key || (other == key && j < i);
    }
    out[rank] = key;
}

kernel void insertion_rows(global int *keys, int n)
{
    global int *row = keys + get_global_id(0) * n;
    for (int i = 1; i < n; i++) {
        int key = row[i], j = i - 1;
        while (j >= 0 && row[j] > key) {
            row[j + 1] = row[j];
            j--;
        }
        row[j + 1] = key;
    }
}
