# Each target installs what it needs. See docs/development.md.

export RELOOM_CACHE ?= $(HOME)/.cache/reloom
JOBS ?= $(shell nproc)
PEERS ?= slow $(filter-out __pycache__,$(notdir $(patsubst %/,%,$(wildcard tests/peers/*/))))
FUZZ_SECONDS ?= 600
PYTEST_WORKERS ?= 2

BUILD_PACKAGES := g++ cmake ninja-build ccache libhwy-dev nlohmann-json3-dev rapidjson-dev \
                  libcli11-dev libfmt-dev libdeflate-dev libisal-dev zlib1g-dev libpcre2-dev \
                  libyaml-cpp-dev
TEST_PACKAGES := libgtest-dev libgmock-dev git ca-certificates
SANITIZER_PACKAGES := clang libclang-rt-dev

# With paths made relative, ccache serves a checkout in any folder.
export CMAKE_CXX_COMPILER_LAUNCHER := ccache
export CCACHE_BASEDIR := $(CURDIR)
export CCACHE_NOHASHDIR := 1
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)
export RELOOM_COMMAND := $(CURDIR)/build/reloom
# Without its caches, every process would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

comma := ,
env_bin = $(RELOOM_CACHE)/envs/$(1)/bin
python = PYTHONPATH="$(CURDIR)/build/python:$(CURDIR)/tests/python" "$(call env_bin,$(1))/python"
configure = cmake -S . -B $(1) -G Ninja --log-level=WARNING
everything = -DRELOOM_WERROR=ON -DRELOOM_TESTS=ON -DRELOOM_BENCH=ON -DRELOOM_PYTHON=ON \
             -DPython_EXECUTABLE="$(call env_bin,$(1))/python"
run_ctest = ctest --test-dir $(1) --output-on-failure --no-tests=error -j $(JOBS)
sanitized = -DCMAKE_CXX_COMPILER=clang++ -DRELOOM_TESTS=ON -DRELOOM_SANITIZE=$(1)
CXX_FILES = $(shell find include src tests bench fuzz cmake -name '*.h' -o -name '*.cpp')

.NOTPARALLEL:
.PHONY: command demo package wheel gpu-kit test test-cpp test-python test-install test-peers \
        test-peer-families test-peer-real test-peer-slow test-peer-types test-gpu-kit \
        test-sanitized fuzz bench bench-quality lint format stub docs clean build-packages \
        test-packages configured sanitized

command: build-packages
	$(call configure,build)
	cmake --build build --target reloom_command

demo: command
	@scripts/demo.sh build/reloom

package: configured
	cmake --build build --target reloom_command reloom_python file_faults

wheel: build-packages
	@scripts/make-wheel.sh dist $(filter %-dev,$(BUILD_PACKAGES))

gpu-kit: wheel
	@scripts/make-gpu-kit.sh dist/reloom-*.whl

test: test-cpp test-python test-install

test-cpp: configured
	cmake --build build
	$(call run_ctest,build)

test-python: package
	$(call python,test) -m pytest tests/python -m "not slow" -n $(PYTEST_WORKERS) --dist loadfile $(PYTEST_ARGS)

test-peer-slow: package
	$(call python,test) -m pytest tests/python -m slow -n $(PYTEST_WORKERS) --dist loadfile $(PYTEST_ARGS)

test-install: package
	"$(call env_bin,test)/python" -m pytest tests/install $(PYTEST_ARGS)

test-peers: $(PEERS:%=test-peer-%)

test-peer-%: package
	@scripts/python-env.sh $*
	$(call python,$*) -m pytest tests/peers/$* $(PYTEST_ARGS)

test-peer-families test-peer-types: test-peer-%: package
	$(call python,test) -m pytest tests/peers/$* -n $(PYTEST_WORKERS) $(PYTEST_ARGS)

# These install the wheel, so the build folder is not on their path.
test-peer-real: wheel
	@scripts/python-env.sh test
	PYTHONPATH="$(CURDIR)/tests/python" "$(call env_bin,test)/python" -m pytest tests/peers/real $(PYTEST_ARGS)

test-gpu-kit: gpu-kit
	@scripts/python-env.sh bare
	"$(call env_bin,bare)/python" dist/gpu-kit/run.py --out dist/gpu-report

test-sanitized: sanitized
	$(call run_ctest,build-address)
	python3 fuzz/run.py build-address 0
	$(call configure,build-thread) $(call sanitized,thread)
	cmake --build build-thread --target base_test plan_test
	$(call run_ctest,build-thread) -R '^(base|plan)$$'

fuzz: sanitized
	python3 fuzz/run.py build-address $(FUZZ_SECONDS) $(FUZZ)

bench: package
	cmake --build build --target kernels_bench
	@scripts/python-env.sh bridge
	@scripts/python-env.sh compressor
	@scripts/python-env.sh deepspeed
	@scripts/python-env.sh verl
	RELOOM_DEEPSPEED_PYTHON="$(call env_bin,deepspeed)/python" RELOOM_VERL_PYTHON="$(call env_bin,verl)/python" \
	RELOOM_COMPRESSOR_PYTHON="$(call env_bin,compressor)/python" \
	RELOOM_KERNELS_BENCH="$(CURDIR)/build/kernels_bench" RELOOM_BRIDGE_PYTHON="$(call env_bin,bridge)/python" \
	    $(call python,test) bench/run.py $(BENCH_ARGS)

bench-quality: package
	@scripts/python-env.sh compressor
	$(call python,compressor) bench/quality.py build

lint: test-packages
	@scripts/install-packages.sh clang-format clang-tidy
	@scripts/python-env.sh lint
	@echo clang-format --dry-run --Werror
	@clang-format --dry-run --Werror $(CXX_FILES)
	"$(call env_bin,lint)/ruff" format --check .
	"$(call env_bin,lint)/ruff" check .
	"$(call env_bin,lint)/mypy"
	$(call configure,build-lint) $(call everything,lint) -DRELOOM_UNITY=OFF
	$(call python,lint) scripts/tidy.py build-lint $(TIDY) --cache "$(RELOOM_CACHE)/tidy" --jobs $(JOBS)

format:
	@scripts/install-packages.sh clang-format
	@scripts/python-env.sh lint
	@clang-format -i $(CXX_FILES)
	"$(call env_bin,lint)/ruff" check --select I --fix .
	"$(call env_bin,lint)/ruff" format .

stub: package
	$(call python,test) -m nanobind.stubgen --quiet -m reloom._core -o python/reloom/_core.pyi

docs: configured
	cmake --build build --target layouts_test
	RELOOM_WRITE_DOCS=1 build/layouts_test --gtest_filter='Docs.*'
	RELOOM_WRITE_DOCS=1 $(call python,test) -m pytest -q tests/python/test_judges_table.py

clean:
	rm -rf build build-lint build-address build-thread build-wheel dist

build-packages:
	@scripts/install-packages.sh $(BUILD_PACKAGES)

test-packages:
	@scripts/install-packages.sh $(BUILD_PACKAGES) $(TEST_PACKAGES)

sanitized: test-packages
	@scripts/install-packages.sh $(SANITIZER_PACKAGES)
	$(call configure,build-address) $(call sanitized,address$(comma)undefined) -DRELOOM_FUZZ=ON
	cmake --build build-address

configured: test-packages
	@scripts/python-env.sh test
	$(call configure,build) $(call everything,test)
