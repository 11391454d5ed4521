"""The rows of the table in tests/core/test_invisible_annotations.py: kinds of thing to annotate.

A kind is the source of a module, which is imported twice: once where `annotate` does nothing, and
once where it is `kprof.region("timed")`. The module defines `subject`, the annotated thing as a
program would refer to it. It defines `use(subject, x)` too, unless using it is only calling it.
`work(x)` returns `2 * x`, and takes WORK_MS on the stopped clock.
"""

import importlib.util
import re
import sys
import textwrap
from typing import NamedTuple

import kprof

WORK_MS = 50
_PRELUDE = """\
import abc, asyncio, contextlib, dataclasses, functools, operator, types, typing
from support.callable_kinds import passing_through, run_to_end

def tick():
    pass

def work(x):
    tick()
    return 2 * x

def use(subject, x):
    return subject(x)
"""


class Kind(NamedTuple):
    source: str
    #: The calls that one `use` records, and how many times it calls `work` inside them.
    calls: int = 1
    works: int = 1
    #: Whether it is for the slow tests: it needs torch or jax, or numba compiles it.
    slow: bool = False
    #: The ways of use in which the annotation is known to show. docs/reference/limits.md has each.
    limits: tuple[str, ...] = ()


def passing_through(function):
    """An ordinary decorator, which hides what kind of function it wraps."""
    import functools

    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def run_to_end(awaitable):
    """Return the result of an awaitable that never suspends. It is much faster than asyncio."""
    try:
        next(awaitable.__await__())
    except StopIteration as stop:
        return stop.value


def load(name, folder, annotated, suffix=""):
    """Import a kind's module, whose name ends in `suffix`, from a file in `folder`."""
    module_name = "kind_" + re.sub(r"\W+", "_", name) + suffix
    path = folder / f"{module_name}.py"
    if not path.exists():
        path.write_text(_PRELUDE + textwrap.dedent(KINDS[name].source))
    spec = importlib.util.spec_from_file_location(module_name, path)
    module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
    module.annotate = kprof.region("timed") if annotated else lambda subject: subject
    spec.loader.exec_module(module)
    return module


def _member(body, use, before="", **details):
    """A kind that is the attribute `member` of a class. `use` is code that uses `owner`."""
    source = [
        textwrap.dedent(before),
        "class Owner:\n    def __init__(self, x): self.x = x",
        textwrap.indent(textwrap.dedent(body), "    "),
        "subject = vars(Owner)['member']",
        f"def use(subject, x):\n    owner = Owner(x)\n    return {use}\n",
    ]
    return Kind("\n".join(source), **details)


_LAZY = """
    class Lazy:
        def __init__(self, compute):
            self.compute, self.__doc__ = compute, compute.__doc__
        def __set_name__(self, owner, name):
            self.name = name
        def __get__(self, instance, owner=None):
            if instance is None:
                return self
            vars(instance)[self.name] = self.compute(instance)
            return vars(instance)[self.name]
    """
_COLLECT = """
        async def collect(items):
            return [item async for item in items]
        def use(subject, x):
            return run_to_end(collect(subject(x)))[0]
    """

FUNCTIONS = {
    "function": Kind('''
        @annotate
        def subject(x: "Number", /, y: int = 0, *rest, scale=1, **more) -> "list[Number]":
            """Double a number.

            >>> subject(2)
            4
            """
            return work(x) * scale + y
        Number = float
        '''),
    "function with attributes": Kind("""
        def subject(x):
            return work(x)
        subject.units = "m"
        subject = annotate(subject)
        """),
    "function under another name": Kind("""
        def original(x, y=0):
            return work(x) + y
        subject = annotate(original)
        """),
    "function annotated twice": Kind("""
        @annotate
        @annotate
        def subject(x):
            return work(x)
        """, calls=2),
    "function whose names clash": Kind("""
        getattr = StopIteration = None
        @annotate
        def subject(span, function=0, *, args=0, kwargs=0):
            return work(span)
        """),
    "lambda": Kind("subject = annotate(lambda x: work(x))"),
    "closure": Kind("""
        def make(offset):
            @annotate
            def inner(x):
                return work(x) + offset
            return inner
        subject = make(0)
        """),
    "function made in the call": Kind("""
        def subject(x):
            @annotate
            def inner(y):
                return work(y)
            return inner(x)
        """),
    "recursive function": Kind("""
        @annotate
        def subject(x, depth=1):
            return subject(x, depth - 1) if depth else work(x)
        """, calls=2),
    "above a decorator": Kind("""
        @annotate
        @passing_through
        def subject(x):
            return work(x)
        """),
    "below a decorator": Kind("""
        def negated(function):
            @functools.wraps(function)
            def wrapper(x):
                return -function(x)
            return wrapper
        @negated
        @annotate
        def subject(x):
            return -work(x)
        """),
    "inside a decorator": Kind("""
        def negated(function):
            @functools.wraps(function)
            @annotate
            def wrapper(x, sign=-1):
                return sign * function(x)
            return wrapper
        @negated
        def subject(x):
            return -work(x)
        """),
    "singledispatch": Kind("""
        @annotate
        @functools.singledispatch
        def subject(x):
            return work(x)
        @subject.register
        def _(x: int):
            return work(x) + 0
        """),
}  # fmt: skip

SUSPENDING = {
    "generator": Kind("""
        @annotate
        def subject(x, times=1):
            yield work(x)
        def use(subject, x):
            return list(subject(x))[0]
        """, calls=2),
    "generator under another name": Kind("""
        def original(x):
            yield work(x)
        subject = annotate(original)
        def use(subject, x):
            return list(subject(x))[0]
        """, calls=2),
    "generator behind a decorator": Kind("""
        @annotate
        @passing_through
        def subject(x):
            yield work(x)
        def use(subject, x):
            return list(subject(x))[0]
        """, calls=2),
    "generator that a decorator starts": Kind("""
        def started(function):
            def start():
                generator = function()
                next(generator)
                return generator
            return start
        @annotate
        @started
        def subject():
            x = yield
            yield work(x)
        def use(subject, x):
            generator = subject()
            return [generator.send(x), *generator][0]
        """, calls=3),
    "generator that a decorator consumes": Kind("""
        def listed(function):
            return functools.wraps(function)(lambda x: list(function(x)))
        @annotate
        @listed
        def subject(x):
            yield work(x)
        def use(subject, x):
            return subject(x)[0]
        """),
    "coroutine": Kind("""
        @annotate
        async def subject(x):
            return work(x)
        def use(subject, x):
            return run_to_end(subject(x))
        """),
    "coroutine behind a decorator": Kind("""
        @annotate
        @passing_through
        async def subject(x):
            return work(x)
        def use(subject, x):
            return run_to_end(subject(x))
        """),
    "generator-based coroutine": Kind("""
        @annotate
        @types.coroutine
        def subject(x):
            return work(x)
            yield
        async def wait(awaitable):
            return await awaitable
        def use(subject, x):
            return run_to_end(wait(subject(x)))
        """),
    "async generator": Kind("""
        @annotate
        async def subject(x):
            yield work(x)
        """ + _COLLECT, calls=2),
    "async generator behind a decorator": Kind("""
        @annotate
        @passing_through
        async def subject(x):
            yield work(x)
        """ + _COLLECT, calls=2),
    "contextmanager": Kind("""
        @annotate
        @contextlib.contextmanager
        def subject(x):
            yield work(x)
            work(x)
        def use(subject, x):
            with subject(x) as value:
                tick()
                return value
        """, calls=2, works=2),
    "contextmanager as a decorator": Kind("""
        @annotate
        @contextlib.contextmanager
        def subject(x):
            work(x)
            yield
        def use(subject, x):
            return subject(x)(work)(x)
        """, calls=2),
    "asynccontextmanager": Kind("""
        @annotate
        @contextlib.asynccontextmanager
        async def subject(x):
            yield work(x)
        async def enter(manager):
            async with manager as value:
                return value
        def use(subject, x):
            return run_to_end(enter(subject(x)))
        """, calls=2),
}  # fmt: skip

OBJECTS = {
    "bound method": Kind('''
        class Model:
            def predict(self, x: float):
                """Predict."""
                return work(x)
        subject = annotate(Model().predict)
        '''),
    "bound generator method": Kind("""
        class Model:
            def batches(self, x):
                yield work(x)
        subject = annotate(Model().batches)
        def use(subject, x):
            return list(subject(x))[0]
        """, calls=2),
    "partial": Kind("""
        def add(offset, x):
            return work(x) + offset
        subject = annotate(functools.partial(add, 0))
        """),
    "partial of a coroutine": Kind("""
        async def add(offset, x):
            return work(x) + offset
        subject = annotate(functools.partial(add, 0))
        def use(subject, x):
            return run_to_end(subject(x))
        """),
    "built-in function": Kind("""
        subject = annotate(operator.add)
        def use(subject, x):
            return subject(x, x)
        """, works=0),
    "method descriptor": Kind("""
        subject = annotate(list.pop)
        def use(subject, x):
            return subject([2 * x])
        """, works=0),
    "ufunc": Kind("""
        import numpy
        subject = annotate(numpy.add)
        def use(subject, x):
            return subject(x, subject.reduce([x]))
        """, works=0),
    "lru_cache": Kind('''
        @annotate
        @functools.lru_cache(maxsize=0)
        def subject(x: int):
            """Remember."""
            return work(x)
        '''),
    "callable instance": Kind('''
        @dataclasses.dataclass
        class Pipeline:
            """Steps."""
            steps: list
            def __call__(self, x: float):
                return work(x)
            def __len__(self):
                return len(self.steps)
            def __iter__(self):
                return iter(self.steps)
            def __add__(self, other):
                return Pipeline(self.steps + other.steps)
            def __enter__(self):
                return self
            def __exit__(self, *error):
                pass
        subject = annotate(Pipeline([1, 2]))
        '''),
    "instance with slots": Kind("""
        class Doubler:
            __slots__ = ("__weakref__",)
            def __call__(self, x):
                return work(x)
        subject = annotate(Doubler())
        """),
    "instance with an async call": Kind("""
        class Handler:
            async def __call__(self, x):
                return work(x)
        subject = annotate(Handler())
        def use(subject, x):
            return run_to_end(subject(x))
        """),
    "class": Kind('''
        @annotate
        class subject:
            """A result."""
            def __init__(self, x: float):
                self.value = work(x)
        def use(subject, x):
            return subject(x).value
        '''),
    "class with __new__": Kind("""
        @annotate
        class subject(tuple):
            def __new__(cls, x):
                return tuple.__new__(cls, [work(x)])
        def use(subject, x):
            return subject(x)[0]
        """),
    "torch module": Kind("""
        import torch
        class Layer(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.weight = torch.nn.Parameter(torch.ones(()))
            def forward(self, x):
                return work(x) * self.weight
        subject = annotate(Layer()).to("cpu").eval()
        """, slow=True),
    "torch module's forward": Kind("""
        import torch
        class Layer(torch.nn.Module):
            @annotate
            def forward(self, x):
                return work(x)
        subject = Layer()
        """, slow=True),
    "torch layer in a network": Kind("""
        import torch
        layer = torch.nn.PReLU(init=1.0)
        subject = torch.nn.Sequential(annotate(layer), torch.nn.Identity())
        def use(subject, x):
            return 2 * subject(torch.as_tensor(x * 1.0))
        """, works=0, slow=True),
    "jax.jit function": Kind("""
        import jax
        def double(x: float):
            return 2 * x
        subject = annotate(jax.jit(double))
        """, works=0, slow=True),
    "jax pytree": Kind("""
        import jax
        subject = annotate(jax.tree_util.Partial(operator.mul, 2.0))
        """, works=0, slow=True),
}  # fmt: skip

DESCRIPTORS = {
    "method": _member("""
        @annotate
        def member(self, y: int = 0):
            return work(self.x) + y
        """, "owner.member()"),
    "method with super": _member("""
        @annotate
        def member(self, *, __private=0):
            return work(self.x) if super().__eq__(self) else None
        """, "owner.member()"),
    "abstract method": _member("""
        @annotate
        @abc.abstractmethod
        def member(self):
            return work(self.x)
        """, "owner.member()"),
    "classmethod": _member("""
        @annotate
        @classmethod
        def member(cls, x):
            return work(x)
        """, "owner.member(x)"),
    "staticmethod": _member("""
        @annotate
        @staticmethod
        def member(x):
            return work(x)
        """, "owner.member(x)"),
    "below classmethod": _member("""
        @classmethod
        @annotate
        def member(cls, x):
            return work(x)
        """, "Owner.member(x)"),
    "classmethod subclass": _member("""
        member = annotate(Tagged(lambda cls, x: work(x), tag="fast"))
        """, "owner.member(x)", """
        class Tagged(classmethod):
            def __new__(cls, function, tag):
                return super().__new__(cls, function)

            def __init__(self, function, tag):
                super().__init__(function)
                self.tag = tag
        """),
    "property": _member('''
        @annotate
        @property
        def member(self):
            """The value."""
            return work(self.x)
        @member.setter
        def member(self, value):
            self.x = value
        ''', "owner.member"),
    "abstract property": _member("""
        @annotate
        @property
        @abc.abstractmethod
        def member(self):
            return work(self.x)
        """, "owner.member"),
    "property subclass": _member("""
        member = annotate(Scaled(lambda self: work(self.x), 1))
        """, "owner.member", """
        class Scaled(property):
            def __init__(self, getter, scale):
                super().__init__(getter, doc="Scaled.")
                self.scale = scale
            def __get__(self, instance, owner=None):
                return self if instance is None else self.fget(instance) * self.scale
        """),
    "cached_property": _member("""
        @annotate
        @functools.cached_property
        def member(self) -> float:
            return work(self.x)
        """, "(owner.member, owner.member)[1]"),
    "cached_property, annotated later": Kind("""
        class Owner:
            @functools.cached_property
            def member(self):
                return work(self.x)
        subject = Owner.member = annotate(Owner.member)
        def use(subject, x):
            owner = Owner()
            owner.x = x
            return (owner.member, owner.member)[1]
        """),
    "partialmethod": _member("""
        member = annotate(functools.partialmethod(lambda self, y, z: work(self.x) + y, 0, z=1))
        """, "owner.member()"),
    "singledispatchmethod": _member("""
        @functools.singledispatchmethod
        def member(self, y):
            return None
        @member.register
        def _(self, y: int):
            return work(self.x)
        member = annotate(member)
        @member.register
        @classmethod
        def _(cls, y: str):
            return work(0)
        """, "owner.member(1) + owner.member('')", calls=2, works=2),
    "cached method": _member("""
        @annotate
        @functools.cache
        def member(self):
            return work(self.x)
        """, "owner.member()"),
    "DynamicClassAttribute": _member("""
        @annotate
        @types.DynamicClassAttribute
        def member(self):
            return work(self.x)
        """, "owner.member"),
    "descriptor with a function": _member('''
        @annotate
        @Lazy
        def member(self):
            """Computed once."""
            return work(self.x)
        ''', "(owner.member, owner.member)[1]", _LAZY),
    "descriptor with no function": _member("""
        member = annotate(Doubled())
        """, "setattr(owner, 'member', x) or owner.member", """
        class Doubled:
            def __set_name__(self, owner, name):
                self.name = name
            def __get__(self, instance, owner=None):
                return self if instance is None else vars(instance)[self.name]
            def __set__(self, instance, value):
                vars(instance)[self.name] = work(value)
        """, calls=2),
    "descriptor that refers to itself": _member("""
        member = annotate(Named())
        """, "owner.member", """
        class Named:
            def __init__(self):
                self.read = lambda instance: work(instance.x) if self.name else None
            def __set_name__(self, owner, name):
                self.name = name
            def __get__(self, instance, owner=None):
                return self if instance is None else self.read(instance)
        """),
    "callable descriptor": _member("""
        @annotate
        @Counted
        def member(self):
            return work(self.x)
        """, "owner.member()", """
        class Counted:
            def __init__(self, function):
                self.function = function
            def __set_name__(self, owner, name):
                self.name = name
            def __get__(self, instance, owner=None):
                return self if instance is None else functools.partial(self, instance)
            def __call__(self, *args):
                return self.function(*args) if self.name else None
        """),
}  # fmt: skip

BLOCKS = {
    "with block": Kind("""
        import kprof
        region = kprof.region if isinstance(annotate, kprof.Annotation) else contextlib.nullcontext
        def subject(x):
            with region("timed"):
                return work(x)
        """),
    "with block of a stored annotation": Kind("""
        import kprof
        is_annotated = isinstance(annotate, kprof.Annotation)
        def subject(x):
            with annotate if is_annotated else contextlib.nullcontext():
                return work(x)
        """),
    "push, pop, mark and fence": Kind("""
        import kprof
        is_annotated = isinstance(annotate, kprof.Annotation)
        def subject(x):
            if is_annotated:
                kprof.push_region("timed")
                kprof.mark("here")
                kprof.fence()
            result = work(x)
            if is_annotated:
                kprof.pop_region()
            return result
        """),
}  # fmt: skip


def _compiled(decorators, body="this.c_tick(); return 2 * x", use="subject(x)", **details):
    """Return a kind that numba compiles. Its code reaches `tick` through a C callback."""
    source = f"""
        import ctypes, sys, numba, numpy
        this = sys.modules[__name__]  # unlike the callback itself, its module can be pickled
        @ctypes.CFUNCTYPE(None)
        def c_tick():
            with contextlib.suppress(KeyError):  # a callback cannot raise
                tick()
        @{decorators[0]}
        @{decorators[1]}
        def subject(x: float) -> float:
            "Twice x."
            {body}
        def use(subject, x):
            return {use}
        """
    return Kind(source, slow=True, **details)


_CFUNC = 'numba.cfunc("f8(f8)")'
COMPILED = {
    "above njit": _compiled(["annotate", "numba.njit"], limits=("show",)),
    "below njit": _compiled(["numba.njit", "annotate"]),
    "above object mode": _compiled(["annotate", "numba.jit(forceobj=True)"], limits=("show",)),
    "below object mode": _compiled(["numba.jit(forceobj=True)", "annotate"]),
    "above cfunc": _compiled(["annotate", _CFUNC], use="subject.ctypes(x)"),
    "below cfunc": _compiled([_CFUNC, "annotate"], use="subject.ctypes(x)"),
    "above vectorize": _compiled(["annotate", "numba.vectorize"]),
    "above stencil": _compiled(
        ["annotate", "numba.stencil"],
        "this.c_tick(); return 2 * x[0]",
        "subject(numpy.array([x]))[0]",
    ),
    "above a compiled generator": _compiled(
        ["annotate", "numba.njit"],
        "this.c_tick(); yield 2 * x",
        "sum(subject(x))",
        calls=2,
        limits=("show",),
    ),
}

KINDS = FUNCTIONS | SUSPENDING | OBJECTS | DESCRIPTORS | BLOCKS | COMPILED
