"""The options of the `%%kprof` and `%kprof` magics. Bad ones raise ValueError.

`%load_ext kprof`: the `%%kprof` and `%kprof` magics.

A magic that runs its cell itself cannot await, and shows in every traceback. So a `%%kprof` cell is
rewritten to a line that starts recording, followed by its own code. IPython runs that as it runs
any cell, and the recording stops when IPython says that the cell is over.
"""

import argparse
import ast
import contextlib
import keyword
import os
import re
import shlex
from typing import Any, NamedTuple, NoReturn

from IPython.core.error import UsageError
from IPython.core.magic import needs_local_scope, no_var_expand
from IPython.display import display

from kprof.core.options import DEFAULT_MAX_SIZE
from kprof.recording import Recording, record
from kprof.report.html.inline import Display
from kprof.tracefile.errors import TraceError

_WORD = re.compile(r"""\s*((?:\\.|[^\s'"\\]|'[^']*'|"[^"]*")+)""")
_TAKES_A_VALUE = re.compile(r"-q*[ov]|--(output|var|html|top|max-size)")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message}; see `%%kprof?`")


def _parser() -> _Parser:
    usage = "%%%%kprof [options]\n       %%kprof [options] statement"
    about = "Record a cell or a statement, and show where its time went."
    parser = _Parser("%kprof", usage, about, add_help=False, allow_abbrev=False)
    add, path = parser.add_argument, os.path.expanduser  # no shell has seen the `~`
    add("-o", "--output", type=path, metavar="TRACE", help="keep the trace in this folder")
    add("--force", action="store_true", help="replace an earlier trace at TRACE")
    add("--memory", action="store_true", help="record the arrays that NumPy and numba allocate")
    add("--sample", action="store_true", help="find the Python functions that spent the time")
    add("--no-auto", action="store_true", help="record annotations only, and leave numba alone")
    add("--max-size", metavar="SIZE", default=DEFAULT_MAX_SIZE, help="the limit for each file")
    add("-v", "--var", metavar="NAME", help="keep the recording in this variable")
    add("--html", type=path, metavar="FILE", help="also write the full report, with its timeline")
    add("--top", type=int, metavar="N", help="rows in each table")
    add("-q", "--quiet", action="store_true", help="show no summary")
    return parser


HELP = _parser().format_help()


def parse(line: str) -> argparse.Namespace:
    options = _parser().parse_args(shlex.split(_without_comment(line)))
    name = options.var
    if name is not None and (keyword.iskeyword(name) or not name.isidentifier()):
        raise ValueError(f"{name!r} cannot be a variable's name; choose another")
    if options.top is not None and options.top < 1:
        raise ValueError(f"--top needs a whole number above 0, not {options.top}")
    return options


def _without_comment(line: str) -> str:
    """shlex would start a comment inside a word too, and so make `run` of `run#2`."""
    place = 0
    while word := _WORD.match(line, place):
        if word[1].startswith("#"):
            return line[:place]
        place = word.end()
    return line


def split(line: str) -> tuple[str, str]:
    """Part the options from the statement, which must reach Python as it was typed."""
    place, is_value = 0, False
    while (word := _WORD.match(line, place)) and (is_value or word[1].startswith("-")):
        if word[1] == "--":
            return line[:place], line[word.end() :].lstrip()
        place, is_value = word.end(), bool(_TAKES_A_VALUE.fullmatch(word[1]))
    return line[:place], line[place:].lstrip()


_CALL = "get_ipython().run_cell_magic('kprof', "  # what IPython makes of `%%kprof`


class _Run(NamedTuple):
    recording: Recording
    options: argparse.Namespace


class _Extension:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        # Of rewritten cells, outermost first, each with IPython's description of its cell.
        self._runs: list[tuple[object, _Run]] = []
        self.hooks = {"post_execute": self._execution_ends, "post_run_cell": self._cell_ends}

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
        running = getattr(self._shell.displayhook.exec_result, "info", None)
        if not (self._runs and self._runs[-1][0] is running):  # %%timeit comes here many times
            self._runs.append((running, self._start(line)))
        return None

    @no_var_expand  # type: ignore[untyped-decorator]
    @needs_local_scope  # type: ignore[untyped-decorator]
    def line_magic(self, line: str, local_ns: dict[str, Any]) -> object:
        __tracebackhide__ = True
        options, statement = split(line)
        return self._execute(self._shell.var_expand(options, 2), statement, local_ns)

    cell_magic.__doc__ = line_magic.__doc__ = HELP

    def _execution_ends(self) -> None:
        # No other word comes of the end of a silent cell, which is what %run makes of each.
        if self._runs and getattr(self._runs[-1][0], "silent", True):
            self.finish_from(len(self._runs) - 1)

    def _cell_ends(self, result: Any) -> None:
        for place, (cell, _) in enumerate(self._runs):  # a cell can run other cells
            if result is None or result.info is cell:
                self.finish_from(place)
                break

    def finish_from(self, place: int) -> None:
        ended, self._runs[place:] = self._runs[place:], []
        with contextlib.ExitStack() as stack:  # an interrupt in one must not leave the rest running
            for _, run in ended:
                stack.callback(self._finish, run)

    def _execute(self, line: str, source: str, local_ns: dict[str, Any]) -> object:
        __tracebackhide__ = True
        if not source.strip():
            raise UsageError("there is nothing to run; write `%kprof f(x)`, or `%%kprof` on a cell")
        shell = self._shell
        source = shell.transform_cell(source)
        number = getattr(shell.displayhook.exec_result, "execution_count", None)
        name = shell.compile.cache(source, number or 0)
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
            options = parse(line)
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
        old.finish_from(0)
        shell.input_transformers_post.remove(old)
        for event, hook in old.hooks.items():
            with contextlib.suppress(ValueError):
                shell.events.unregister(event, hook)
    for kind in ("line", "cell"):
        shell.magics_manager.magics[kind].pop("kprof", None)
