"""`%load_ext kprof`: the `%%kprof` and `%kprof` magics.

A magic that executes its cell itself cannot support `await`, and appears in every traceback. So a
`%%kprof` cell is rewritten: a first line starts the recording, and the cell's own code follows.
IPython runs that like any other cell, and the recording stops at IPython's end-of-cell event.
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

from kprof.core.options import MAGIC, add_flags, flag_values
from kprof.integrations import cells
from kprof.recording import Recording, record
from kprof.report.html.inline import Display
from kprof.tracefile.errors import TraceError

_SHELL_WORD = re.compile(r"""\s*((?:\\.|[^\s'"\\]|'[^']*'|"[^"]*")+)""")
_CELL_MAGIC_CALL = "get_ipython().run_cell_magic('kprof', "  # IPython's translation of `%%kprof`


class _Parser(argparse.ArgumentParser):
    """Raises ValueError for a bad flag, where argparse would exit."""

    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message}; see `%%kprof?`")


def _parser() -> _Parser:
    usage = "%%%%kprof [options]\n       %%kprof [options] statement"
    about = "Record a cell or a statement, and show where its time went."
    parser = _Parser("%kprof", usage, about, add_help=False, allow_abbrev=False)
    add = parser.add_argument
    path = os.path.expanduser  # there is no shell to expand `~`
    add("-o", "--output", type=path, metavar="TRACE", help="keep the trace in this folder")
    add("--force", action="store_true", help="replace an earlier trace at TRACE")
    add_flags(parser, MAGIC, argparse.ArgumentTypeError)
    add("-v", "--var", metavar="NAME", help="keep the recording in this variable")
    add("--html", type=path, metavar="FILE", help="also write the full report, with its timeline")
    add("--source", action="store_true", help="put annotated source in the --html report")
    add("--full", action="store_true", help="show every table and finding")
    add("--top", type=int, metavar="N", help="the number of rows in each table")
    add("-q", "--quiet", action="store_true", help="show no summary")
    return parser


HELP = _parser().format_help()
_FLAGS_WITH_VALUES = {
    flag for action in _parser()._actions if action.nargs != 0 for flag in action.option_strings
}


def parse(line: str) -> argparse.Namespace:
    """Parse a magic's flags, or raise ValueError."""
    arguments = _parser().parse_args(shlex.split(_without_comment(line)))
    name = arguments.var
    if name is not None and (keyword.iskeyword(name) or not name.isidentifier()):
        raise ValueError(f"{name!r} cannot be a variable's name; choose another")
    if arguments.top is not None and arguments.top < 1:
        raise ValueError(f"--top needs a whole number above 0, not {arguments.top}")
    if arguments.source and not arguments.html:
        raise ValueError("--source is for the HTML report; add --html FILE")
    return arguments


def _without_comment(line: str) -> str:
    """Remove a trailing comment. shlex would also start one inside a word, such as `run#2`."""
    position = 0
    while word := _SHELL_WORD.match(line, position):
        if word[1].startswith("#"):
            return line[:position]
        position = word.end()
    return line


def split(line: str) -> tuple[str, str]:
    """Split the text after `%kprof` into the flags and the statement, which is left as typed."""
    position = 0
    expects_value = False
    while word := _SHELL_WORD.match(line, position):
        if word[1] == "--":
            return line[:position], line[word.end() :].lstrip()
        if not (expects_value or word[1].startswith("-")):
            break
        position = word.end()
        flag = re.sub(r"^-q+(?=\w)", "-", word[1])  # `-qv NAME` is short for `-q -v NAME`
        expects_value = flag in _FLAGS_WITH_VALUES
    return line[:position], line[position:].lstrip()


class _Run(NamedTuple):
    """One use of a magic."""

    recording: Recording
    arguments: argparse.Namespace


class _Extension:
    """The magics of one shell, and the input transformer for `%%kprof`."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        # The rewritten cells that are running, outermost first, each with its `ExecutionInfo`.
        self._runs: list[tuple[object, _Run]] = []
        self.hooks = {"post_execute": self._after_execute, "post_run_cell": self._after_cell}

    def __call__(self, lines: list[str]) -> list[str]:
        """Rewrite a `%%kprof` cell. This starts nothing, as IPython may never run the cell."""
        if len(lines) != 1 or not lines[0].startswith(_CELL_MAGIC_CALL):
            return lines
        try:
            line, cell = ast.literal_eval(lines[0].strip().removeprefix(_CELL_MAGIC_CALL)[:-1])
        except (SyntaxError, ValueError, TypeError):
            return lines
        if not isinstance(cell, str) or not cell.strip():
            return lines
        code: str = self._shell.input_transformer_manager.transform_cell(cell)
        # IPython drops leading blank lines. Put them back, so that tracebacks have the right lines.
        blank_lines = ["\n"] * cell[: len(cell) - len(cell.lstrip())].count("\n")
        start_line = f"{_CELL_MAGIC_CALL}{line!r}, None)\n"
        return [start_line, *blank_lines, *self(code.splitlines(keepends=True))]

    @needs_local_scope  # type: ignore[untyped-decorator]
    def cell_magic(self, line: str, cell: str | None, local_ns: dict[str, Any]) -> object:
        __tracebackhide__ = True
        if cell is not None:  # called directly, as in a notebook that was exported to a script
            return self._execute(line, cell, local_ns)
        cell_info = getattr(self._shell.displayhook.exec_result, "info", None)
        if not (self._runs and self._runs[-1][0] is cell_info):  # %%timeit repeats the first line
            self._runs.append((cell_info, self._start(line)))
        return None

    @no_var_expand  # type: ignore[untyped-decorator]
    @needs_local_scope  # type: ignore[untyped-decorator]
    def line_magic(self, line: str, local_ns: dict[str, Any]) -> object:
        __tracebackhide__ = True
        flags, statement = split(line)
        return self._execute(self._shell.var_expand(flags, depth=2), statement, local_ns)

    cell_magic.__doc__ = line_magic.__doc__ = HELP

    def _after_execute(self) -> None:
        """Finish a silent cell, which gets no `post_run_cell` event. %run's cells are silent."""
        if self._runs and getattr(self._runs[-1][0], "silent", True):
            self.finish_from(len(self._runs) - 1)

    def _after_cell(self, result: Any) -> None:
        """Finish the cell that has ended, and any cells that it ran."""
        for index, (cell_info, _) in enumerate(self._runs):
            if result is None or result.info is cell_info:
                self.finish_from(index)
                break

    def finish_from(self, index: int) -> None:
        """Finish the run at `index` in `_runs`, and those nested in it."""
        ended = self._runs[index:]
        del self._runs[index:]
        with contextlib.ExitStack() as stack:  # an interrupt in one must not leave the rest running
            for _, run in ended:
                stack.callback(self._finish, run)

    def _execute(self, line: str, source: str, local_ns: dict[str, Any]) -> object:
        """Record `source` with the flags in `line`, and return its last expression's value."""
        __tracebackhide__ = True
        if not source.strip():
            raise UsageError("there is nothing to run; write `%kprof f(x)`, or `%%kprof` on a cell")
        shell = self._shell
        source = shell.transform_cell(source)
        cell_number = getattr(shell.displayhook.exec_result, "execution_count", None)
        file = shell.compile.cache(source, cell_number or 0)
        body = shell.transform_ast(shell.compile.ast_parse(source, file)).body
        last = body.pop().value if body and isinstance(body[-1], ast.Expr) else ast.Constant(None)
        statements = shell.compile(ast.Module(body, []), file, "exec")
        expression = shell.compile(ast.fix_missing_locations(ast.Expression(last)), file, "eval")
        run = self._start(line)
        try:
            cells.save(file)
            exec(statements, shell.user_global_ns, local_ns)
            return eval(expression, shell.user_global_ns, local_ns)
        finally:
            self._finish(run)

    def _start(self, line: str) -> _Run:
        """Start a recording with the flags in `line`."""
        try:
            arguments = parse(line)
            keywords = flag_values(arguments, MAGIC)
            recording = record(arguments.output, force=arguments.force, **keywords)
            return _Run(recording.__enter__(), arguments)
        except (TraceError, ValueError) as error:
            raise UsageError(str(error).replace("pass force=True", "add --force")) from None

    def _finish(self, run: _Run) -> None:
        """Stop a recording, and show or save it as its flags ask."""
        recording, arguments = run
        recording.__exit__()
        if arguments.var:
            self._shell.push({arguments.var: recording})
        try:
            if not arguments.quiet:
                summary, title = recording.summary()._data, recording._cell_title
                more = "For more: `%%kprof --full`."
                display(Display(summary, arguments.top, arguments.full, title, more))
            if arguments.html:
                recording.trace().write_html(arguments.html, source=arguments.source)
        except (TraceError, OSError) as error:  # must not replace the cell's value or exception
            self._shell.show_usage_error(f"no report: {error}")


def load(shell: Any) -> None:
    """Add the magics to an IPython shell, replacing those of an earlier load."""
    unload(shell)
    extension = _Extension(shell)
    shell.register_magic_function(extension.cell_magic, "cell", "kprof")
    shell.register_magic_function(extension.line_magic, "line", "kprof")
    shell.input_transformers_post.append(extension)
    for event, hook in extension.hooks.items():
        shell.events.register(event, hook)


def unload(shell: Any) -> None:
    """Remove the magics from an IPython shell, and finish any recordings that they started."""
    # Match by module and not by class: %autoreload can leave an instance of an earlier class here.
    transformers = shell.input_transformers_post
    for extension in [item for item in transformers if type(item).__module__ == __name__]:
        extension.finish_from(0)
        transformers.remove(extension)
        for event, hook in extension.hooks.items():
            with contextlib.suppress(ValueError):
                shell.events.unregister(event, hook)
    for kind in ("line", "cell"):
        shell.magics_manager.magics[kind].pop("kprof", None)
