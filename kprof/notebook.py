"""`%load_ext kprof`: the `%%kprof` and `%kprof` magics.

A magic that runs its cell itself cannot await, and shows in every traceback. So a `%%kprof` cell is
rewritten to a line that starts recording, followed by its own code. IPython runs that as it runs
any cell, and the recording stops when IPython says that the cell is over.
"""

import argparse
import ast
import contextlib
import re
import shlex
from typing import Any, NamedTuple

from IPython.core.error import UsageError
from IPython.core.magic import needs_local_scope, no_var_expand
from IPython.display import display

from kprof.core.sizes import DEFAULT_MAX_SIZE
from kprof.recording import Recording, record
from kprof.report.html.inline import Display
from kprof.tracefile.errors import TraceError

_CALL = "get_ipython().run_cell_magic('kprof', "  # what IPython makes of `%%kprof`
_WORD = re.compile(r"""\s*((?:[^\s'"]|'[^']*'|"[^"]*")+)""")
_TAKE_A_VALUE = ("-o", "--output", "-v", "--var", "--html", "--top", "--max-size")


def _parser() -> argparse.ArgumentParser:
    class Parser(argparse.ArgumentParser):
        def error(self, message: str) -> Any:
            raise UsageError(f"{message}; see `%%kprof?`")

    usage = "%%%%kprof [options]\n       %%kprof [options] statement"
    about = "Record a cell or a statement, and show where its time went."
    parser = Parser("%kprof", usage, about, add_help=False, allow_abbrev=False)
    add = parser.add_argument
    add("-o", "--output", metavar="TRACE", help="keep the trace in this folder")
    add("--force", action="store_true", help="replace an earlier trace at TRACE")
    add("--memory", action="store_true", help="record the arrays that NumPy and numba allocate")
    add("--sample", action="store_true", help="find the Python functions that spent the time")
    add("--no-auto", action="store_true", help="record annotations only, and leave numba alone")
    add("--max-size", metavar="SIZE", default=DEFAULT_MAX_SIZE, help="the limit for each file")
    add("-v", "--var", metavar="NAME", help="keep the recording in this variable")
    add("--html", metavar="FILE", help="also write the full report, with its timeline")
    add("--top", type=int, metavar="N", help="rows in each table")
    add("-q", "--quiet", action="store_true", help="show no summary")
    return parser


class _Run(NamedTuple):
    recording: Recording
    options: argparse.Namespace


class _Extension:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._cell: object = None  # IPython's description of the cell that began last
        self._run: _Run | None = None  # of a rewritten cell
        self._recorded_cell: object = None
        self.hooks = {
            "pre_run_cell": self._cell_begins,
            "post_execute": self._execution_ends,
            "post_run_cell": self._cell_ends,
        }

    def __call__(self, lines: list[str]) -> list[str]:
        """Rewrite a `%%kprof` cell. IPython does this to cells that it never runs, too."""
        if len(lines) != 1 or not lines[0].startswith(_CALL):
            return lines
        try:
            line, cell = ast.literal_eval(lines[0].strip().removeprefix(_CALL)[:-1])
        except (SyntaxError, ValueError, TypeError):
            return lines
        if not isinstance(cell, str) or not cell.strip():
            return lines
        code: str = self._shell.input_transformer_manager.transform_cell(cell)
        blank = cell[: len(cell) - len(cell.lstrip())].count("\n")  # so that lines keep numbers
        return [f"{_CALL}{line!r}, None)\n", *["\n"] * blank, *self(code.splitlines(True))]

    @needs_local_scope  # type: ignore[untyped-decorator]
    def cell_magic(self, line: str, cell: str | None, local_ns: dict[str, Any]) -> object:
        __tracebackhide__ = True
        if cell is not None:  # called by hand, as in a notebook that was turned into a script
            return self._execute(line, cell, local_ns)
        if self._run is None:
            self._run, self._recorded_cell = self._start(line), self._cell
        return None

    @no_var_expand  # type: ignore[untyped-decorator]
    @needs_local_scope  # type: ignore[untyped-decorator]
    def line_magic(self, line: str, local_ns: dict[str, Any]) -> object:
        __tracebackhide__ = True
        options, statement = _split(line)
        return self._execute(self._shell.var_expand(options, 2), statement, local_ns)

    cell_magic.__doc__ = line_magic.__doc__ = _parser().format_help()

    def _cell_begins(self, info: object) -> None:
        self._cell = info

    def _execution_ends(self) -> None:
        if self._recorded_cell is None:  # it ran silently, so no other word of its end will come
            self.finish_cell()

    def _cell_ends(self, result: Any) -> None:
        self._cell = None
        if result is None or result.info is self._recorded_cell:  # a cell can run other cells
            self.finish_cell()

    def finish_cell(self) -> None:
        run, self._run, self._recorded_cell = self._run, None, None
        if run is not None:
            self._finish(run)

    def _execute(self, line: str, source: str, local_ns: dict[str, Any]) -> object:
        __tracebackhide__ = True
        if not source.strip():
            raise UsageError("there is nothing to run; write `%kprof f(x)`, or `%%kprof` on a cell")
        shell = self._shell
        source = shell.transform_cell(source)
        name = shell.compile.cache(source)
        body = shell.transform_ast(shell.compile.ast_parse(source, name)).body
        last = body.pop().value if body and isinstance(body[-1], ast.Expr) else ast.Constant(None)
        statements = shell.compile(ast.Module(body, []), name, "exec")
        value = shell.compile(ast.fix_missing_locations(ast.Expression(last)), name, "eval")
        run = self._start(line)
        try:
            exec(statements, shell.user_global_ns, local_ns)
            return eval(value, shell.user_global_ns, local_ns)
        finally:
            self._finish(run)

    def _start(self, line: str) -> _Run:
        try:
            options = _parser().parse_args(shlex.split(line, comments=True))
            if options.var is not None and not options.var.isidentifier():
                raise ValueError(f"{options.var!r} cannot be a variable's name; choose another")
            if options.top is not None and options.top < 1:
                raise ValueError(f"--top needs a whole number above 0, not {options.top}")
            recording = record(
                options.output,
                auto=not options.no_auto,
                memory=options.memory,
                sample=options.sample,
                force=options.force,
                max_size=options.max_size,
            )
            return _Run(recording.__enter__(), options)
        except (TraceError, ValueError) as error:
            raise UsageError(str(error).replace("pass force=True", "add --force")) from None

    def _finish(self, run: _Run) -> None:
        recording, options = run
        recording.__exit__()
        if options.var:
            self._shell.push({options.var: recording})
        try:
            if not options.quiet:
                display(Display(recording.summary()._data, options.top))
            if options.html:
                recording.trace().write_html(options.html)
        except (TraceError, OSError) as error:  # the cell's own outcome must stand
            self._shell.show_usage_error(f"no report: {error}")


def _split(line: str) -> tuple[str, str]:
    """Part the options from the statement, which must reach Python as it was typed."""
    place, is_value = 0, False
    while (word := _WORD.match(line, place)) and (is_value or word[1].startswith("-")):
        if word[1] == "--":
            return line[:place], line[word.end() :].lstrip()
        place, is_value = word.end(), word[1] in _TAKE_A_VALUE
    return line[:place], line[place:].lstrip()


def load(shell: Any) -> None:
    unload(shell)
    extension = _Extension(shell)
    shell.register_magic_function(extension.cell_magic, "cell", "kprof")
    shell.register_magic_function(extension.line_magic, "line", "kprof")
    shell.input_transformers_post.append(extension)
    for event, hook in extension.hooks.items():
        shell.events.register(event, hook)


def unload(shell: Any) -> None:
    # By module, not by class: %autoreload can leave an instance of an earlier class here.
    for old in [one for one in shell.input_transformers_post if type(one).__module__ == __name__]:
        old.finish_cell()
        shell.input_transformers_post.remove(old)
        for event, hook in old.hooks.items():
            with contextlib.suppress(ValueError):
                shell.events.unregister(event, hook)
    for kind in ("line", "cell"):
        shell.magics_manager.magics[kind].pop("kprof", None)
