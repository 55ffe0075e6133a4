"""A kernel of two arrays and a number, into which the tests of footprints put a body.

Unless a test says otherwise, there are 64 work-items, and the block is those from 8 to 15.
"""

import numpy as np
from footprints import footprints, traced

from master.plan.regions import Region

LENGTH = 1024
OWN = range(8, 16)
ALL = range(LENGTH)
DECLARATIONS = " ".join(
    [
        "typedef struct { int key; float value[3]; } Item;",
        "typedef struct { global int *base; int pitch; } View;",
        "typedef union { int whole; uchar parts[4]; } Pun;",
        "typedef struct { int key; union { int x; float y; }; } Nameless;",
        "constant int STEPS[4] = {0, 100, 300, 700};",
        "int twice(int x) { return 2 * x; }",
        "void put(global int p[], int at) { if (at >= 12) return; p[at] = 1; }",
        "global int *row(global int *p, int y) { return &p[y * 100]; }",
        "void advance(int *at) { *at += 5; }",
        "typedef struct { int low, high; } Pair;",
        "typedef struct { int key; char flag; } Padded;",
        "int low_of(Pair pair) { return pair.low; }",
        "int next(int *at) { return *at += 5; }",
        "Pair make(int *at) { Pair made = {next(at), 1}; return made; }",
        "int hop(global int **p) { *p += 5; return 0; }",
        "int set(global int *p) { return *p = 1; }",
        "int jumpy(int x) { if (x) goto in; if (x > 3) { in: x++; } return x; }",
        "int add(int x, int y) { return x + y; }",
        "__attribute__((const)) int lie(int *at) { return ++*at; }",
    ]
)
MACROS = (
    "'-DAT(x,y)=((y)*n+(x))' '-DFLAT(p)=(p.y*n+p.x)' '-DLANE(v,k)=v.s##k' "
    "'-DWHILE(c)=for(;c;)' '-DUP_TO(j,end)=for(;j<end;j++)' "
    "'-DSWAPPED(v)=(v).yx' '-DSECOND(p)=p->y'"
)


def source(body):
    """The body begins on line 2."""
    head = "kernel void k(global int *a, global int *b, int n) { int i = get_global_id(0);"
    return f"{DECLARATIONS} {head}\n{body}\n}}"


def arguments(length=LENGTH, n=40):
    return np.empty(length, np.int32), np.empty(length, np.int32), np.int32(n)


def infer(body, given=None, size=(64,), block=(range(1, 2),), options="", **settings):
    launch = size, (8,) * len(size), given or arguments()
    return footprints(source(body), "k", *launch, block, options=f"{MACROS} {options}", **settings)


def signals(body):
    return traced(source(body), "k", (64,), (8,), arguments())[0].signals


def ints(*groups):
    indices = np.array([index for group in groups for index in group], np.int64)
    return Region.covering(4 * indices, 4 * indices + 4)


def each(formula, *counts):
    """The formula's value for each work-item of the block, and each turn of nested loops."""
    return [formula(i, *turns) for i in OWN for turns in np.ndindex(*counts)]
