"""Random statements whose parts C lets the compiler evaluate in any order.

The kernel that is analysed leaves the order open. The one that is traced spells out a random one,
so that footprints are compared with orders that this driver would never choose.
"""

from generated_expressions import rule

_PAIRS = [
    "{} + {}",
    "{} - 2 * {}",
    "({} < {}) * 9",
    "weigh({}, {})",
    "max({}, {})",
    "weigh(((int2)({}, {})).x, 1)",
    "((int4)(0, {}, {}, 1)).z",
    "((Bounds){{{}, {}}}).low",
    "((Bounds){{.high = {}, .low = {}}}).low",
    "((int2)({} & 1) && (int2)({} & 2)).x",
    "((int2)(-1, 0) ? (int2)({}) : (int2)({})).x",
]


class Orders:
    """Rules for `Kernel`."""

    def unordered(self, template, *parts):
        """Emits the template around the parts, each of which is a type and an expression."""
        names = [self.fresh("part") for _ in parts]
        order = self.random.sample(list(zip(names, parts)), len(parts))
        if self.traced:
            self.emit(*(f"{kind} {name} = {text};" for name, (kind, text) in order))
        self.emit(template.format(*(names if self.traced else (text for _, text in parts))))

    def _counters(self):
        """Two new variables, and integers that read or change them."""
        first, second, alias = self.fresh("v"), self.fresh("v"), self.fresh("q")
        self.emit(f"int {first} = {self.count()} & 15, {second} = {self.global_id()} & 15;")
        self.emit(f"int *{alias} = &{self.pick(first, second)};")
        self._add(first, second)
        uses = first, second, f"{alias}[0]", f"bump(&{first})", f"bump(&{second})", f"bump({alias})"
        return first, second, [("int", self.pick(*uses)), ("int", self.pick(*uses[3:]))]

    @rule("statement", 3)
    def unordered_operands(self):
        first, second, parts = self._counters()
        self.random.shuffle(parts)
        buffer, pair, name = self.buffer(), self.pick(*_PAIRS), self.fresh("w")
        template = self.pick(
            f"{buffer}[60 + ({pair})] = 1;",
            f"{buffer}[60 + ({pair})] = 1;",
            f"{buffer}[{{}}] {self.pick('=', '+=')} {{}};",
            f"({buffer} + {{}})[{{}}] = 1;",
            f"((global Bounds *){buffer})[{{}}] = (Bounds){{{{{{}}, 1}}}};",
            f"vstore2((int2)({{}}), {{}}, {buffer});",
            f"int {name}[2] = {{{{{{}}, {{}}}}}}; {buffer}[{name}[0]] = 1;",
        )
        self.unordered(template, *parts)
        self.emit(f"{self.buffer()}[{self.pick(first, second)}] = 1;")

    @rule("statement", 2)
    def unordered_update(self):
        name, _, (_, change) = self._counters()
        if self.traced:
            self.unordered(f"{name} = {{}} + {{}};", ("int", name), change)
        else:
            self.unordered("{} += {};", ("int", name), change)
        self.emit(f"{self.buffer()}[{name}] = 1;")

    @rule("statement", 2)
    def unordered_memory(self):
        buffer, at, name = self.buffer(), self.fresh("v"), self.fresh("loaded")
        self.emit(f"int {at} = {self.index()};")
        parts = [("int", f"mark({buffer}, {at})"), ("int", f"{buffer}[{at}]")]
        self.random.shuffle(parts)
        self.unordered(f"int {name} = {self.pick(*_PAIRS[3:])};", *parts)

    @rule("statement", 1)
    def unordered_pointer(self):
        name = self.fresh("p")
        self.emit(f"global int *{name} = {self.buffer()} + {self.count()};")
        self.unordered("({})[{}] = 1;", ("global int *", name), ("int", f"hop(&{name})"))
        self.pointers.append(name)
