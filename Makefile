PYTHON ?= python3
BUS ?= memory
BIN := .venv/bin

.PHONY: bench-console test-console test-docs chromium
.PHONY: bytecode test-upgrade-helm test-upgrade-argo
.PHONY: bench-report bench-use mutants
.PHONY: demo test test-first test-second test-third test-pure test-runtime test-upgrade test-outages released bench-handover test-gpu test-install test-oldest chaos judge judge-remedies differential generate lint format \
	bench-trace bench-backlog bench-scale-up bench-throughput bench-growth bench-watchers bench-scrape bench-stall \
	bench-packing bench-churn bench-links bench-agent bench-mig bench-mig-handover bench-queue bench-queue-shares \
	bench-overuse bench-sharing bench-moves bench-idle-day bench-plain-pods bench-gangs bench-reclaim bench-scaling \
	bench-commands bench-managed-fields bench-replay bench-splits bench-fair-order bench-starts

demo: .venv/.local
	@$(BIN)/python examples/demo.py --bus $(BUS)

# The tests that start servers run in three lanes at once, since each spends most of its time waiting.
# Those that mostly compute take the CPU that is left.
FIRST := tests/kubelet tests/chaos
SECOND := tests/e2e tests/monitoring
PURE := $(addprefix tests/,scheduler placement state explain replay inputs render operators mutants)
PURE += tests/judge/test_remedies.py

test: .venv/.dev
ifdef ARGS
	$(BIN)/pytest $(ARGS)
else
	$(MAKE) --jobs=4 --keep-going --output-sync=target --no-print-directory test-first test-second test-third test-pure
endif

test-first: bytecode
	$(BIN)/pytest --durations=10 $(FIRST)

test-second: bytecode
	$(BIN)/pytest --durations=10 $(SECOND)

test-third: bytecode
	$(BIN)/pytest --durations=10 $(addprefix --ignore=,$(FIRST) $(SECOND) $(PURE))

test-pure: bytecode
	nice $(BIN)/pytest $(PURE)

# The tests start hundreds of Python processes, and those in the sandbox cannot keep what they compile.
bytecode: .venv/.dev
	$(BIN)/python -m compileall -q agents benchmarks consumers gpubus pipeline tests/kubelet/rig

test-runtime: bytecode
	$(BIN)/python -m tests.runtime $(ARGS)

test-console: bytecode chromium
	$(BIN)/pytest tests/console/browser/test_*.py $(ARGS)

# Only root can install it. Anybody else is told to by the tests, which then fail.
chromium:
	@{ command -v chromium || command -v chromium-browser || command -v google-chrome; } >/dev/null \
		|| [ "$$(id -u)" != 0 ] || { apt-get update -qq && DEBIAN_FRONTEND=noninteractive \
		apt-get install -qq --no-install-recommends chromium >/dev/null; }

# The last release's source, from the git history.
RELEASE := 7810f79
released: | $(BIN)/pip
	rm -rf .venv/released && mkdir .venv/released
	git archive --output=.venv/released.tar $(RELEASE) && tar -xf .venv/released.tar -C .venv/released
	$(BIN)/python -m compileall -q $(addprefix .venv/released/,agents consumers gpubus pipeline)

# CI runs it in two parts, of which the shorter follows test-runtime.
test-upgrade-helm: PART := -k "not argo_cd"
test-upgrade-argo: PART := -k argo_cd
test-upgrade test-upgrade-helm test-upgrade-argo: bytecode released
	$(BIN)/pytest tests/kubelet/upgrade/test_upgrade.py $(PART) $(ARGS)

test-outages: .venv/.dev released
	$(BIN)/python -m tests.runtime tests/runtime/test_outages.py $(ARGS)

test-docs: bytecode
	$(BIN)/pytest $(wildcard tests/docs/test_*.py) $(ARGS)

test-gpu: .venv/.dev
	$(BIN)/pytest tests/gpu/test_real_card.py $(ARGS)

bench-overuse: .venv/.dev
	$(BIN)/pytest -s tests/gpu/measure_card.py -k overuser $(ARGS)

bench-sharing: .venv/.dev
	$(BIN)/pytest -s tests/gpu/measure_card.py -k time_slicing $(ARGS)

test-install: .venv/.dev
	$(BIN)/pytest tests/install/test_install.py $(ARGS)

# On the oldest Kubernetes that the chart admits.
test-oldest: .venv/.dev
	GPUBUS_KUBERNETES_VERSION=$$(sed -n 's/^kubeVersion: ">=\([0-9]*\.[0-9]*\).*/\1/p' deploy/chart/Chart.yaml) \
		$(BIN)/pytest tests/kubelet tests/chart $(ARGS)

chaos: .venv/.local
	$(BIN)/python -m benchmarks.chaos $(ARGS)

judge: .venv/.local
	$(BIN)/python -m benchmarks.judge $(ARGS)

judge-remedies: .venv/.local
	$(BIN)/python -m benchmarks.judge.remedies $(ARGS)

differential: .venv/.local
	$(BIN)/python -m benchmarks.differential $(ARGS)

mutants: .venv/.dev
	nice $(BIN)/python -m benchmarks.mutants $(ARGS)

generate: .venv/.dev
	$(BIN)/python -m deploy.schemas
	$(BIN)/python -m deploy.dashboards
	$(BIN)/python -m deploy.chart_files

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

bench-trace: .venv/.local
	@test -n "$(TRACE)" || { echo "give the folder of the openb CSVs: make $@ TRACE=path" >&2; exit 2; }
	$(BIN)/python -m benchmarks.live_trace "$(TRACE)" $(ARGS)

bench-backlog bench-commands bench-gangs bench-reclaim bench-quota bench-splits bench-throughput bench-growth bench-watchers bench-scrape bench-stall bench-report bench-use: bench-%: .venv/.local
	$(BIN)/python -m benchmarks.$* $(ARGS)

bench-packing bench-churn bench-queue-shares bench-plain-pods: bench-%: .venv/.plot
	@test -n "$(TRACE)" || { echo "give the folder of the openb CSVs: make $@ TRACE=path" >&2; exit 2; }
	$(BIN)/python -m benchmarks.$(subst -,_,$*) "$(TRACE)" $(ARGS)

bench-teams: .venv/.plot
	@test -n "$(TRACES)" || { echo "give the folder of the job traces: make $@ TRACES=path" >&2; exit 2; }
	$(BIN)/python -m benchmarks.team_waits "$(TRACES)" $(ARGS)

bench-queue: .venv/.plot
	@test -n "$(TRACES)" || { echo "give the folder of the job traces: make $@ TRACES=path" >&2; exit 2; }
	$(BIN)/python -m benchmarks.queue_waits "$(TRACES)" $(ARGS)

bench-fair-order: .venv/.plot
	@test -n "$(TRACES)" || { echo "give the folder of the job traces: make $@ TRACES=path" >&2; exit 2; }
	$(BIN)/python -m benchmarks.fair_order "$(TRACES)" $(ARGS)

bench-console: bytecode chromium
	$(BIN)/python -m benchmarks.console $(ARGS)

bench-starts: .venv/.plot
	@test -n "$(TRACES)" || { echo "give the folder of the job traces: make $@ TRACES=path" >&2; exit 2; }
	$(BIN)/python -m benchmarks.starts "$(TRACES)" $(ARGS)

bench-scale-up: .venv/.local
	$(BIN)/python -m benchmarks.scale_up $(ARGS)

bench-moves: .venv/.plot
	$(BIN)/python -m benchmarks.moves "$(TRACES)" $(ARGS)

bench-scaling bench-managed-fields: bench-%: .venv/.local
	$(BIN)/python -m benchmarks.$(subst -,_,$*) $(ARGS)

bench-replay: .venv/.local
	@test -n "$(TRACES)" || { echo "give the folder of the job traces: make $@ TRACES=path" >&2; exit 2; }
	$(BIN)/python -m benchmarks.replay_cpu "$(TRACES)/venus-sep" $(ARGS)

bench-idle-day: .venv/.plot
	$(BIN)/python -m benchmarks.idle_day $(ARGS)

bench-agent: .venv/.local
	$(BIN)/python -m benchmarks.agent_node $(ARGS)

bench-handover: .venv/.local released
	$(BIN)/python -m benchmarks.handover $(ARGS)

bench-links: .venv/.local
	$(BIN)/python -m benchmarks.links $(ARGS)

bench-mig: .venv/.local
	$(BIN)/python -m benchmarks.mig_churn $(ARGS)

bench-mig-handover: .venv/.local
	$(BIN)/python -m benchmarks.mig_handover $(ARGS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "gpubus needs Python 3.11 or later; name one, as in: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

# One stamp for each extra of pyproject.toml.
.venv/.%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$*]'
	@touch $@
