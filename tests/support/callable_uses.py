"""The columns of the table in tests/core/test_invisible_annotations.py: ways to use a callable.

A way takes the module of a kind (see callable_kinds.py), and returns what it observed. That must be
the same with and without the annotation. So must the type of the error, if it raises one.
"""

import abc
import asyncio
import copy
import doctest
import enum
import functools
import inspect
import operator
import pickle
import pydoc
import re
import sys
import types
import typing
import weakref
from unittest import mock

WAYS = {}
SLOW_WAYS = {}  # these need torch or jax


def way(function, table=WAYS):
    table[function.__name__.replace("_", " ")] = function
    return function


slow_way = functools.partial(way, table=SLOW_WAYS)


def outcome(function, *args):
    """Return the result of a call, or the type of its error."""
    try:
        return function(*args)
    except Exception as error:
        return type(error)


def _text(value):
    return re.sub(r"0x[0-9a-f]+", "0x", repr(value))


def _used(module, subject):
    return float(module.use(subject, 3))


@way
def call(module):
    return _used(module, module.subject)


@way
def call_wrongly(module):
    try:
        module.subject(no_such_parameter=1)
    except TypeError as error:
        return str(error).split("() ")[-1]


@way
def raise_an_error(module):
    module.tick = mock.Mock(side_effect=KeyError("from the work"))
    try:
        return _used(module, module.subject)
    except KeyError as error:
        return error.args, error.__context__


@way
def read_attributes(module):
    names = ["__name__", "__qualname__", "__module__", "__doc__", "__annotations__", "__defaults__"]
    names += ["__kwdefaults__", "__isabstractmethod__", "__self__", "__func__", "units", "name"]
    return {name: outcome(lambda n: _text(getattr(module.subject, n)), name) for name in names}


@way
def write_attributes(module):
    module.subject.note = 1
    seen = module.subject.note, vars(module.subject)["note"], "note" in dir(module.subject)
    seen += (inspect.getattr_static(module.subject, "note", 1),)
    del module.subject.note
    return seen, hasattr(module.subject, "note")


@way
def change_the_defaults(module):
    if inspect.isfunction(module.subject) and module.subject.__defaults__ == (0,):
        module.subject.__defaults__ = (100,)
    return _used(module, module.subject)


@way
def show(module):
    return _text(module.subject), pydoc.describe(module.subject)


@way
def check_the_class(module):
    return module.subject.__class__.__name__, callable(module.subject)


@way
def use_special_methods(module):
    def enter(subject):
        with subject as entered:
            return entered is subject

    subject = module.subject
    uses = [len, bool, list, enter, operator.itemgetter(0), lambda s: s + s, lambda s: s in {s}]
    return [_text(outcome(use, subject)) for use in uses], subject == subject


@way
def ask_inspect(module):
    predicates = [name for name in dir(inspect) if name.startswith("is")]
    predicates = [name for name in predicates if getattr(inspect, name).__module__ == "inspect"]
    found = {name: outcome(getattr(inspect, name), module.subject) for name in predicates}
    return {name for name, answer in found.items() if answer is True}


@way
def ask_whether_it_is_async(module):
    asked = module.subject, getattr(module.subject, "__call__", None)  # noqa: B004
    return [inspect.iscoroutinefunction(function) for function in asked]


@way
def read_the_signature(module):
    return _text(inspect.signature(module.subject))


@way
def read_the_argspec(module):
    return _text(inspect.getfullargspec(module.subject))


@way
def read_the_source(module):
    return inspect.getsourcelines(module.subject), inspect.getfile(module.subject)


@way
def read_the_code(module):
    code = module.subject.__code__
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    location = code.co_name, code.co_filename, code.co_firstlineno
    return parameters, location, module.subject.__globals__["__name__"]


@way
def resolve_type_hints(module):
    return typing.get_type_hints(module.subject)


@way
def run_doctests(module):
    tests = doctest.DocTestFinder().find(module)
    runner = doctest.DocTestRunner()
    return [(test.name, test.lineno, tuple(runner.run(test))) for test in tests]


@way
def hold_weakly(module):
    return weakref.ref(module.subject)() is module.subject


@way
def store_in_a_class(module):
    class Holder(abc.ABC):  # noqa: B024
        member = module.subject

    instance = object.__new__(type("Concrete", (), {"member": module.subject}))
    is_bound = callable(module.subject) and instance.member is not module.subject
    return Holder.__abstractmethods__, is_bound


@way
def store_in_an_enum(module):
    return list(enum.Enum("Choice", {"member": module.subject}).__members__)


@way
def wrap_again(module):
    wrapper = functools.wraps(module.subject)(lambda *args: module.subject(*args))
    return _used(module, wrapper), _used(module, functools.partial(module.subject))


@way
def run_in_asyncio(module):
    async def main():
        return await asyncio.create_task(module.subject(3))

    return asyncio.run(main()) if "run_to_end(subject" in inspect.getsource(module.use) else None


@way
def shallow_copy(module):
    copied = copy.copy(module.subject)
    return copied is module.subject, _used(module, copied)


@way
def deep_copy(module):
    copied = copy.deepcopy(module.subject)
    return copied is module.subject, _used(module, copied)


@way
def send_with_pickle(module):
    try:
        data = pickle.dumps(module.subject)
    except (pickle.PicklingError, AttributeError, TypeError):  # which one depends on the version
        return None
    return _used(module, pickle.loads(data))


def _send_by_value(module, pickler, **options):
    """Pickle the subject as if it were in a script, which the receiver cannot import."""
    del sys.modules[module.__name__], module.__spec__, module.__loader__
    return _used(module, pickler.loads(pickler.dumps(module.subject, **options)))


@way
def send_with_cloudpickle(module):
    import cloudpickle

    return _used(module, cloudpickle.loads(cloudpickle.dumps(module.subject)))


@way
def send_with_cloudpickle_by_value(module):
    import cloudpickle

    return _send_by_value(module, cloudpickle)


@way
def send_with_dill(module):
    import dill

    return _used(module, dill.loads(dill.dumps(module.subject)))


@way
def send_with_dill_by_value(module):
    import dill

    # With `recurse`, dill takes seconds to fail on even a bare singledispatch function.
    return _send_by_value(module, dill, recurse="singledispatch" not in module.__name__)


@way
def cache_with_joblib(module):
    import joblib.func_inspect

    source, *location = joblib.func_inspect.get_func_code(module.subject)
    return _text(source), location, joblib.func_inspect.get_func_name(module.subject)


@way
def tokenize_with_dask(module):
    import dask.base

    first, second = (dask.base.tokenize(module.subject, ensure_deterministic=True) for _ in "12")
    return first == second, first == dask.base.tokenize(module.work)


@way
def put_in_a_pydantic_model(module):
    import pydantic

    body = {"member": module.subject, "__module__": module.__name__}
    return list(
        types.new_class("Model", (pydantic.BaseModel,), {}, lambda n: n.update(body)).model_fields
    )


@way
def validate_with_pydantic(module):
    import pydantic

    return type(pydantic.validate_call(module.subject)).__name__


@way
def mock_with_autospec(module):
    fake = mock.create_autospec(module.subject)
    accepts = [outcome(lambda n: bool([fake(*range(n))]), count) for count in (0, 1, 9)]
    return accepts, isinstance(fake, mock.AsyncMock)


def _compile_with_torch(module, function, **options):
    """Compile `function`. Return its result, and the operations of each graph, over two calls."""
    import torch

    if "async def" in inspect.getsource(module):
        return None  # torch cannot compile coroutines, and trying can crash it
    graphs = []

    def backend(graph, inputs):
        graphs.append([node.target for node in graph.graph.nodes if node.op == "call_function"])
        return graph

    torch.compiler.reset()
    compiled = torch.compile(function, backend=backend, **options)
    return [float(compiled(torch.tensor(3.0)).detach()) for _ in range(2)], graphs


@slow_way
def call_in_a_full_torch_graph(module):
    def function(x):
        return module.use(module.subject, x + 1) - 1

    return _compile_with_torch(module, function, fullgraph=True)


@slow_way
def compile_with_torch(module):
    if inspect.getsource(module).count("def use(") == 1:  # using it is only calling it
        return _compile_with_torch(module, module.subject, fullgraph=True)
    return None


@slow_way
def split_a_torch_graph(module):
    import torch

    # This compiles six graphs for each kind, so it takes only one kind for each type of stand-in.
    kinds = "function|generator|method|callable_instance|cached_method|torch_module|with_block"
    if not re.fullmatch(rf"kind_({kinds})_\d+", module.__name__):
        return None

    def function(x):
        return module.use(module.subject, x + 1) - 1

    module.tick = lambda: torch._dynamo.graph_break()
    return _compile_with_torch(module, function)


@slow_way
def train_with_torch(module):
    import torch

    network = torch.nn.ModuleDict({"part": module.subject})
    network.train(False).double().load_state_dict(network.state_dict())
    return list(copy.deepcopy(network).state_dict()), module.subject.training, repr(network)


@slow_way
def transform_with_jax(module):
    import jax

    def function(x):
        return module.use(module.subject, x)

    batch = jax.numpy.arange(2.0)
    transformed = jax.jit(function)(3.0), jax.grad(function)(3.0), jax.vmap(function)(batch)
    return [value.tolist() for value in transformed]


@slow_way
def trace_with_jax(module):
    import jax

    return str(jax.make_jaxpr(jax.jit(module.subject))(3.0))


@slow_way
def flatten_with_jax(module):
    import jax

    leaves, structure = jax.tree.flatten(module.subject)
    return len(leaves), _used(module, structure.unflatten(leaves))
