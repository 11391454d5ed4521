# Each target sets up what it needs in .venv. Needs Python 3.11 or later and a C compiler.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
ENGINES ?= c python
# numba-cuda replaces numba's own CUDA target for a whole environment, so it gets a second one.
CUDA_VENV ?= $(VENV)-cuda
CUDA_BIN := $(CUDA_VENV)/bin
# Most of what is installed is never imported, so compiling it ahead would waste minutes.
PIP_FLAGS := --quiet --disable-pip-version-check --no-compile
INSTALL := $(BIN)/python -m pip install $(PIP_FLAGS)
BUILD_INPUTS := pyproject.toml setup.py $(wildcard kprof/_native/*/*.[ch] kprof/_native/*/*/*.[ch])
C_FLAGS := -std=c11 -O2 -Wall -Wextra -Wshadow -Wstrict-prototypes -Werror -Ikprof/_native/lib
UNSANITIZED_STRESS := exact_counts or no_span[c] or no_span[python] or harms_nothing[c]
TOOLKIT := CUDA_HOME=$(abspath $(CUDA_VENV))/toolkit
# Build machines often set this, and then every worker of pytest compiles every test again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-sampler test-attach test-free-threaded test-cuda test-gpu fuzz lint bench wheel clean

demo: $(VENV)/kprof.stamp
	$(BIN)/kprof run --force -o demo.kprof examples/heat.py

# These test commands, the viewer, the demos and the docs, and run on the C engine only.
C_ENGINE_ONLY := tests/live tests/workloads tests/e2e/cli/test_scale.py tests/e2e/cli/test_export_process.py \
	tests/e2e/launcher/test_live_terminal.py tests/e2e/launcher/test_repeats.py tests/e2e/test_docs.py
# Each file runs in one worker, so that its shared fixtures are set up once.
test: $(VENV)/test.stamp
	for engine in $(ENGINES); do \
		ignored=$$([ $$engine = c ] || echo $(addprefix --ignore=,$(C_ENGINE_ONLY))); \
		KPROF_ENGINE=$$engine $(BIN)/python -m pytest -q -n auto --dist loadfile \
			--no-loadscope-reorder $$ignored $(TESTS) || exit 1; \
	done

test-slow: $(VENV)/test.stamp $(VENV)/kokkos.stamp $(VENV)/numba-extras.stamp $(VENV)/frameworks.stamp
	$(BIN)/python -m pytest -q -n auto --dist worksteal -m slow

# The sampler reads the interpreter's frames, whose layout differs in every version of Python. This
# is for a version that gets few other tests: make test-sampler PYTHON=python3.12 VENV=.venv312
test-sampler: export KPROF_ENGINE = c
test-sampler: $(VENV)/few-tests.stamp
	$(BIN)/python -m pytest -q -n auto tests/e2e/sampler $(TESTS)
	$(BIN)/python -m pytest -q -m slow tests/slow/test_native.py -k "harms_nothing[c]"

# Attaching differs in every version of Python too. ATTACH_TESTS is an expression for pytest's -k.
# The viewer's test needs packages that few-tests.stamp leaves out.
ATTACH_TESTS ?= not viewer
test-attach: $(VENV)/few-tests.stamp
	KPROF_ENGINE=c $(BIN)/python -m pytest -q -n auto -m "" tests/e2e/attach -k "$(ATTACH_TESTS)"

# make test-free-threaded PYTHON=python3.14t VENV=.venv314t. Any test fails once the GIL is on.
# The two files that it leaves out need many other libraries, and gevent has no wheel for it.
test-free-threaded: export KPROF_FAIL_ON_GIL = 1
test-free-threaded: $(VENV)/few-tests.stamp
	KPROF_ENGINE=c $(BIN)/python -m pytest -q -n auto --dist loadfile -m "not slow" \
		tests/free_threaded tests/core tests/e2e/sampler tests/e2e/core/test_leaks.py \
		tests/e2e/runtime/test_subinterpreters.py tests/integrations/test_arrays.py \
		--ignore tests/core/test_invisible_annotations.py --ignore tests/core/test_task_tracks.py
	KPROF_ENGINE=python $(BIN)/python -m pytest -q -n auto --dist loadfile \
		tests/core/test_registry.py tests/core/test_span_pairing.py -k "not keep_queuing"
	$(BIN)/python -m pytest -q -n auto -m slow tests/slow/test_native.py -k "$(UNSANITIZED_STRESS)"

GPU_TESTS := tests/integrations/cuda tests/spaces tests/workloads
MLIR_TESTS := tests/integrations/cuda/test_cuda_mlir.py tests/spaces/test_device_math.py
# These would show nothing new on a second target.
NUMBA_CUDA_ONLY := tests/integrations/cuda/test_cuda_stub.py tests/e2e/numba/test_gpu_check.py \
	tests/e2e/numba/test_spaces_on_simulator.py
# The real compiler and numba.cuda's host code, with no device: on numba-cuda, on numba-cuda-mlir,
# and on numba's own target. With --stub-gpu, the `gpu` tests' kernels run on the CPU.
test-cuda: $(VENV)/test.stamp $(CUDA_VENV)/toolkit.stamp
	KPROF_ENGINE=c $(CUDA_BIN)/python -m pytest -q -n auto -m cuda
	KPROF_ENGINE=c $(CUDA_BIN)/python -m pytest -q -n auto --stub-gpu -m gpu $(GPU_TESTS)
	KPROF_ENGINE=c $(CUDA_BIN)/python -m pytest -q -n auto --dist loadfile -p support.on_mlir \
		--stub-gpu -m "mlir or gpu" $(MLIR_TESTS)
	KPROF_ENGINE=python $(TOOLKIT) $(BIN)/python -m pytest -q -n auto -m cuda \
		$(addprefix --ignore=,$(NUMBA_CUDA_ONLY))
	KPROF_ENGINE=c $(TOOLKIT) $(BIN)/python -m pytest -q -n auto --stub-gpu -m gpu \
		tests/spaces/test_patterns.py -k "triad or cumsum or atomic"

# On a real device, in $(PYTHON) as it is: GPU nodes often reach no package index. It ends within
# eight minutes, of which the runner takes at most 410 s. If the C engine does not build, the checks
# use the Python engine. GPU_CHECK=--stub tries them on the stub driver.
test-gpu:
	-timeout 60 $(PYTHON) setup.py --quiet build_ext --inplace
	PYTHONPATH=tests$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) -m gpu_check $(GPU_CHECK)

# The reader, on damaged files. Each failure is kept as build/fuzz/failed-*.
FUZZ_SECONDS ?= 600
fuzz: $(VENV)/kprof.stamp $(VENV)/fuzz.stamp
	rm -f build/fuzz/failed-*
	PYTHONPATH=tests OPENBLAS_NUM_THREADS=1 $(BIN)/python -m fuzz build/fuzz -max_total_time=$(FUZZ_SECONDS)
	! ls build/fuzz/failed-* 2>/dev/null

lint: $(VENV)/kprof.stamp $(VENV)/lint.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	include=$$($(BIN)/python -c "import sysconfig; print(sysconfig.get_path('include'))"); \
	for file in kprof/_native/*/*.c kprof/_native/*/*/*.c; do \
		$(CC) $(C_FLAGS) -isystem "$$include" -c $$file -o /dev/null || exit 1; \
	done

bench: $(VENV)/kprof.stamp $(VENV)/bench.stamp
	$(BIN)/python -m benchmarks

# Writes the sdist to dist/, with a manylinux wheel that is built from it for $(PYTHON). The compiler
# is Zig's clang, which links against an old glibc on any machine: 2.17 is that of RHEL 7.
GLIBC ?= 2.17
WHEEL_TOOLS := $(CURDIR)/build/wheel-tools
wheel: ARCH = $(shell uname -m)
wheel: ZIG_CC = $(shell echo $(WHEEL_TOOLS)/lib/python*/site-packages/ziglang/zig) cc -target $(ARCH)-linux-gnu.$(GLIBC)
wheel: $(WHEEL_TOOLS)/tools.stamp
	rm -rf build/wheel
	$(WHEEL_TOOLS)/bin/python -m build --quiet --sdist --outdir build/wheel
	KPROF_REQUIRE_C_ENGINE=1 CC="$(ZIG_CC)" LDSHARED="$(ZIG_CC) -shared" \
		ZIG_GLOBAL_CACHE_DIR=$(WHEEL_TOOLS)/cache ZIG_LOCAL_CACHE_DIR=$(WHEEL_TOOLS)/cache \
		$(WHEEL_TOOLS)/bin/pip --python "$$($(PYTHON) -c 'import sys; print(sys.executable)')" \
		wheel --quiet --disable-pip-version-check --no-deps --no-cache-dir -w build/wheel build/wheel/*.tar.gz
	PATH="$(WHEEL_TOOLS)/bin:$$PATH" auditwheel repair \
		--plat manylinux_$(subst .,_,$(GLIBC))_$(ARCH) -w dist build/wheel/*.whl
	cp build/wheel/*.tar.gz dist

clean:
	rm -rf $(VENV) $(CUDA_VENV) build dist *.egg-info demo.kprof gpu-results.json kprof/_native/*.so

$(VENV)/pip.stamp:
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) "pip>=25.1"
	touch $@

$(VENV)/kprof.stamp: $(VENV)/pip.stamp $(BUILD_INPUTS)
	$(INSTALL) --editable .
	touch $@

$(VENV)/test.stamp: $(VENV)/pip.stamp $(BUILD_INPUTS)
	$(INSTALL) --editable ".[test]"
	touch $@ $(VENV)/kprof.stamp $(VENV)/few-tests.stamp

# For the targets that run a part of the tests. Many test packages have no free-threaded build.
$(VENV)/few-tests.stamp: $(VENV)/pip.stamp $(BUILD_INPUTS)
	$(INSTALL) --editable . cloudpickle hypothesis joblib pytest pytest-xdist
	touch $@ $(VENV)/kprof.stamp

# A real Kokkos program. Its extension module needs only NumPy.
$(VENV)/kokkos.stamp: $(VENV)/pip.stamp
	$(INSTALL) --no-deps pennylane-lightning-kokkos==0.45.0
	touch $@

# For the sampler's tests: numba calls BLAS through SciPy, and TBB is its third threading layer.
$(VENV)/numba-extras.stamp: $(VENV)/pip.stamp
	$(INSTALL) scipy "tbb; platform_machine == 'x86_64'"
	touch $@

# Annotations must be invisible to their compilers.
$(VENV)/frameworks.stamp: $(VENV)/pip.stamp
	$(INSTALL) torch==2.13.0 jax
	touch $@

$(VENV)/lint.stamp $(VENV)/bench.stamp $(VENV)/fuzz.stamp: $(VENV)/%.stamp: $(VENV)/pip.stamp pyproject.toml
	$(INSTALL) --group $*
	touch $@

$(WHEEL_TOOLS)/tools.stamp: pyproject.toml
	$(PYTHON) -m venv --clear $(WHEEL_TOOLS)
	$(WHEEL_TOOLS)/bin/python -m pip install $(PIP_FLAGS) "pip>=25.1"
	$(WHEEL_TOOLS)/bin/python -m pip install $(PIP_FLAGS) --group wheel
	touch $@

$(CUDA_VENV)/cuda.stamp: $(BUILD_INPUTS)
	$(PYTHON) -m venv $(CUDA_VENV)
	$(CUDA_BIN)/python -m pip install $(PIP_FLAGS) --editable ".[cuda,cuda-mlir,test]"
	touch $@

# numba's own target cannot find the compiler in wheels, so lay them out as a toolkit.
$(CUDA_VENV)/toolkit.stamp: $(CUDA_VENV)/cuda.stamp
	rm -rf $(CUDA_VENV)/toolkit
	mkdir -p $(CUDA_VENV)/toolkit/nvvm
	cd $(CUDA_VENV)/toolkit && wheels=$$(echo "$$PWD"/../lib/python*/site-packages/nvidia/cu13) && \
		ln -s "$$wheels/lib" lib64 && ln -s "$$wheels/lib" nvvm/lib64 && \
		ln -s "$$wheels/nvvm/libdevice" nvvm/libdevice
	touch $@
