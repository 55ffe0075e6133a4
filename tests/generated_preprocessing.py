"""Random kernels whose indices hang on preprocessing, and on constants that drivers choose."""

import random

RANGE_FUNCTIONS = "get_group_id", "get_global_size", "get_num_groups", "get_global_offset"
CONSTANTS = [
    *("CLK_LOCAL_MEM_FENCE", "CLK_GLOBAL_MEM_FENCE", "CLK_ADDRESS_REPEAT", "CLK_ADDRESS_CLAMP"),
    *("CLK_FILTER_LINEAR", "CLK_ADDRESS_NONE", "CLK_NORMALIZED_COORDS_TRUE", "FP_ILOGB0"),
    *("__OPENCL_VERSION__", "__OPENCL_C_VERSION__", "CL_VERSION_1_2", "__LINE__", "FLT_DIG"),
]
SIZES = [
    *("sizeof(1.0)", "sizeof(M_PI_F)", "sizeof(size_t)", "sizeof(float3)", "sizeof(bool)"),
    *("sizeof(struct { float4 a; float b; })", "sizeof(struct { char a; long8 b; })"),
    *("sizeof(local int *)", "vec_step(int3)", "sizeof(LONG_MAX)", "__alignof__(float16)"),
]
MAY_BE_DEFINED = [
    *RANGE_FUNCTIONS,
    *("cl_khr_fp64", "cl_khr_fp16", "cl_nobody_has_this", "__IMAGE_SUPPORT__", "__SPIR__"),
    *("__x86_64__", "__FAST_RELAXED_MATH__", "POCL_DEVICE_ADDRESS_BITS", "A", "B", "M_PI"),
]
OPTIONS = "", "-cl-single-precision-constant", "-cl-fast-relaxed-math", "-DB=3", "-cl-std=CL1.2"
HEADER = """
#define JOIN(a, b) a##b
#define QUOTE(a) #a
#define TEXT(a) QUOTE(a)
#define HAS(name) defined(name)
#define A 2
"""


class Program:
    """Kernels k0, k1 and so on. Each copies from `in` to `out` at offsets that it works out."""

    def __init__(self, seed, kernels=4):
        self._random = random.Random(seed)
        self._may_paste = seed % 2 == 0  # that changes what the master must ask
        self.options = self._random.choice(OPTIONS)
        self.kernels = [f"k{number}" for number in range(kernels)]
        header = HEADER if self._may_paste else "#define A 2\n#define HAS(name) defined(name)\n"
        self.text = header + "".join(map(self._kernel, self.kernels))

    def _kernel(self, name):
        return (
            f"{self._redefinition()}kernel void {name}(global int *out, global const int *in) {{\n"
            f"uint r = 0, w = 0;\n{self._block(2)}"
            "size_t i = get_group_id(0) * 16 + get_local_id(0) + get_global_offset(0);\n"
            "out[i + w % 61] = in[i + r % 61] + get_global_size(0) + get_num_groups(0);\n}\n"
        )

    def _redefinition(self):
        name, pick = self._random.choice(RANGE_FUNCTIONS), self._random.random()
        undefined = self._directive("undef", name)
        if pick < 0.25:
            return undefined + self._directive("define", f"{name}(d) ((int){name}(d))")
        return undefined if pick < 0.5 else ""

    def _block(self, depth):
        return "".join(self._statement(depth) for _ in range(self._random.randint(2, 4)))

    def _statement(self, depth):
        choice, pick = self._random.choice, self._random.random()
        if depth and pick < 0.4:
            text = self._opener() + self._block(depth - 1)
            for _ in range(choice([0, 0, 1, 2])):
                text += self._directive("elif", self._condition()) + self._block(depth - 1)
            if choice([True, False]):
                text += self._directive("else") + self._block(depth - 1)
            return text + self._directive("endif")
        if depth and pick < 0.5:
            operator = choice(['_Pragma("{}_macro(\\"A\\")")\n', '#pragma {}_macro("A")\n'])
            change = self._directive("undef", "A") + f"#define A {self._random.randint(0, 9)}\n"
            return operator.format("push") + change + self._block(0) + operator.format("pop")
        if pick > 0.85:
            return choice(
                [
                    *("/*\n#else\n*/\n", "// \\\n#endif\n", "/\\\n* \n#if 0\n*\\\n/\n", "\n" * 7),
                    f"#line {self._random.randint(1, 90)}\n",
                    "#if 0\nit's /* no comment\n#endif\n",
                ]
            )
        return f"{choice('rw')} = {choice('rw')} * 3 + {self._value()};\n"

    def _opener(self):
        if self._random.random() < 0.4:
            name = self._random.choice(MAY_BE_DEFINED)
            return self._directive(self._random.choice(["ifdef", "ifndef"]), name)
        return self._directive("if", self._condition())

    def _condition(self):
        choice, name = self._random.choice, self._random.choice(MAY_BE_DEFINED)
        return choice(
            [
                *(f"defined({name})", f"!HAS({choice(RANGE_FUNCTIONS)})", "__LINE__ % 2", "A > 2"),
                f"__LINE__ > {self._random.randint(1, 99)}",
                f"{self._spelt(choice(CONSTANTS[-5:]))} % 3",
            ]
        )

    def _value(self):
        choice, pick = self._random.choice, self._random.random()
        if pick < 0.15 and self._may_paste:
            return f"sizeof(TEXT({choice(CONSTANTS + MAY_BE_DEFINED[4:])}))"
        return self._spelt(choice(CONSTANTS)) if pick < 0.6 else choice([*SIZES, "A", "A", "A"])

    def _spelt(self, name):
        if not self._may_paste or self._random.random() < 0.5:
            return name
        cut = self._random.choice([n for n in range(1, len(name)) if name[n].isalpha()])
        return f"JOIN({name[:cut]}, {name[cut:]})"

    def _directive(self, name, rest=""):
        choice = self._random.choice
        name = choice([name, name, name, f"{name[0]}\\\n{name[1:]}"])
        return f"{choice(['#', '#', ' # ', '%:', '/* */ #/**/'])}{name} {rest}\n"
