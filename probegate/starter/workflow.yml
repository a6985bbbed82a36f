# Runs the probegate studies on a GPU runner, and fails unless every claim is green.
name: probegate

# Not on pull requests: on a self-hosted runner, one from a fork would run a stranger's code.
on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  claims:
    # The repository variable PROBEGATE_RUNNER names your GPU runner's label.
    runs-on: ${{ vars.PROBEGATE_RUNNER || 'self-hosted' }}
    timeout-minutes: 120
    env:
      # What pip installs probegate from: a git address, or a wheel in this repository.
      REQUIREMENT: ${{ vars.PROBEGATE_REQUIREMENT || '@REQUIREMENT@' }}
      # The torch build that suits the runner's driver: a requirement, and the index that has it.
      TORCH: ${{ vars.PROBEGATE_TORCH || 'torch' }}
      TORCH_INDEX: ${{ vars.PROBEGATE_TORCH_INDEX }}
      HF_TOKEN: ${{ secrets.HF_TOKEN }} # only gated models need it
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install
        run: |
          python -m venv "$RUNNER_TEMP/probegate"
          echo "$RUNNER_TEMP/probegate/bin" >> "$GITHUB_PATH"
          source "$RUNNER_TEMP/probegate/bin/activate"
          pip install "$TORCH" ${TORCH_INDEX:+--index-url "$TORCH_INDEX"}
          pip install "$TORCH" "${REQUIREMENT:?set the repository variable PROBEGATE_REQUIREMENT}"
      # Models and results stay in the runner's own cache folders. Do not add actions/cache for
      # them: anyone who can open a pull request can read what it saves.
      # With --probe-device cuda, a runner without CUDA fails instead of running slowly.
      - name: Run the studies
        run: pytest -m refusal_probes --probe-device=cuda
      - name: Verify the report
        run: probegate verify probe-report
      - name: Write the job summary
        if: ${{ !cancelled() && hashFiles('probe-report/report.md') != '' }}
        run: cat probe-report/report.md >> "$GITHUB_STEP_SUMMARY"
      - name: Upload the report
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: probe-report
          path: probe-report
