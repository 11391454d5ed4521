# Each target sets up what it needs in .venv. Needs Python 3.11 or later and a C compiler.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
BUILD_INPUTS := pyproject.toml setup.py $(wildcard kprof/_native/*/*.[ch])
C_FLAGS := -std=c11 -O2 -Wall -Wextra -Wshadow -Wstrict-prototypes -Werror -Ikprof/_native/lib

.PHONY: demo test test-slow lint bench clean

demo: $(VENV)/kprof.stamp
	$(BIN)/kprof run --force -o demo.kprof examples/heat.py

test: $(VENV)/kprof.stamp $(VENV)/test.stamp
	KPROF_ENGINE=c $(BIN)/python -m pytest -q -n auto
	KPROF_ENGINE=python $(BIN)/python -m pytest -q -n auto

test-slow: $(VENV)/kprof.stamp $(VENV)/test.stamp
	$(BIN)/python -m pytest -q -n auto -m slow

lint: $(VENV)/kprof.stamp $(VENV)/lint.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	include=$$($(BIN)/python -c "import sysconfig; print(sysconfig.get_path('include'))"); \
	for file in kprof/_native/*/*.c; do \
		$(CC) $(C_FLAGS) -isystem "$$include" -c $$file -o /dev/null || exit 1; \
	done

bench: $(VENV)/kprof.stamp $(VENV)/bench.stamp
	$(BIN)/python -m benchmarks

clean:
	rm -rf $(VENV) build dist *.egg-info demo.kprof kprof/_native/*.so

$(VENV)/pip.stamp:
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) "pip>=25.1"
	touch $@

$(VENV)/kprof.stamp: $(VENV)/pip.stamp $(BUILD_INPUTS)
	$(INSTALL) --editable .
	touch $@

$(VENV)/test.stamp: $(VENV)/pip.stamp pyproject.toml
	$(INSTALL) --editable ".[test]"
	touch $@

$(VENV)/lint.stamp $(VENV)/bench.stamp: $(VENV)/%.stamp: $(VENV)/pip.stamp pyproject.toml
	$(INSTALL) --group $*
	touch $@
