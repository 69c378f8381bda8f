PYTHON ?= python3
VENV ?= .venv
PY := $(VENV)/bin/python
PIP := $(PY) -m pip install --quiet

CSRC := $(shell find csrc -type f)
PACKAGE := $(VENV)/.installed-package
EVERYTHING := $(VENV)/.installed-all $(PACKAGE)
.PHONY: test test-large sanitize lint format docs demo bench evidence wheel clean

test: $(EVERYTHING)
	$(PY) -m pytest -n 2 --dist worksteal

test-large: $(EVERYTHING)
	$(PY) -m pytest -m large

demo: $(VENV)/.installed-demo $(PACKAGE)
	$(PY) examples/demo.py

bench: $(EVERYTHING)
	$(PY) -m bench.speed

evidence: $(EVERYTHING)
	$(PY) -m bench.accuracy

# A warning fails the build: a broken link, or a public name with no docstring.
docs: $(EVERYTHING)
	rm -rf build/docs docs/api
	$(PY) -m sphinx --conf-dir docs --doctree-dir build/docs/.doctrees --fail-on-warning --quiet . build/docs
	cp build/docs/README.html build/docs/index.html

lint: $(EVERYTHING)
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy
	$(VENV)/bin/lint-imports --no-cache --no-logo

format: $(EVERYTHING)
	$(PY) -m ruff check --fix --select I .
	$(PY) -m ruff format .
	$(VENV)/bin/clang-format -i $(CSRC)

# A Linux wheel to hand on. It leaves libgomp to torch: a second OpenMP runtime would bring a
# second pool of threads, which torch.set_num_threads and a fork know nothing of.
wheel: $(EVERYTHING)
	rm -rf build/wheel
	$(PY) -m build --outdir build/wheel
	PATH="$(abspath $(VENV))/bin:$$PATH" auditwheel repair --exclude libgomp.so.1 \
		--wheel-dir dist build/wheel/*.whl

# The kernels' tests, on a separate build under AddressSanitizer and UBSan. Needs GCC.
SANITIZE := -fsanitize=address,undefined -fno-sanitize-recover=all
sanitize: $(EVERYTHING)
	CXXFLAGS="$(SANITIZE) -O0 -g1" LDFLAGS="$(SANITIZE)" $(PY) setup.py -q build -b build/sanitize \
		--build-lib build/sanitize/lib
	cd build/sanitize/lib && ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$(c++ -print-file-name=libasan.so) $$(c++ -print-file-name=libstdc++.so)" \
		$(abspath $(PY)) -m pytest -n 2 -o pythonpath=$(CURDIR)/build/sanitize/lib \
		-k "baseline or avx or test_bindings" $(addprefix $(CURDIR)/tests/ops/test_,chain.py lattice.py \
		long_chains.py edge_cases.py errors.py masks.py layouts.py log_cdf.py sort.py network.py) \
		$(addprefix $(CURDIR)/tests/,distributions/test_binned.py distributions/test_pointwise.py \
		losses/test_sampling.py diagnostics/test_diagnostics.py backends/test_bindings.py)

# The dependencies and the package are separate steps, so the C++ is compiled once for all targets.
$(VENV)/.installed-pip:
	$(PYTHON) -m venv $(VENV)
	$(PIP) "pip>=26.2"
	touch $@

$(VENV)/.installed-demo: pyproject.toml | $(VENV)/.installed-pip
	$(PIP) --only-deps ".[demo]"
	touch $@

$(VENV)/.installed-all: pyproject.toml | $(VENV)/.installed-pip
	$(PIP) --only-deps ".[bench,demo,dev,docs,evidence,test]"
	$(PIP) --no-deps --group ngboost
	touch $@

$(PACKAGE): setup.py $(CSRC) | $(VENV)/.installed-pip
	$(PIP) --no-deps --editable .
	touch $@

clean:
	rm -rf $(VENV)/.installed-* build dist docs/api *.egg-info cmtp2_ext/backends/*.so
