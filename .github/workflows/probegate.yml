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
      REQUIREMENT: ${{ vars.PROBEGATE_REQUIREMENT || '.[dev]' }}
      HF_TOKEN: ${{ secrets.HF_TOKEN }} # only gated models need it
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install
        run: |
          pip install "${REQUIREMENT:?set the repository variable PROBEGATE_REQUIREMENT}"
      - name: Restore models, labels and activations
        uses: actions/cache/restore@v4
        with:
          path: |
            ~/.cache/huggingface/hub
            ~/.cache/probegate
          key: probegate-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: probegate-
      # With --probe-device cuda, a runner without CUDA fails instead of running slowly.
      - name: Run the studies
        run: pytest -m refusal_probes --probe-device cuda --junitxml probe-report/junit.xml
      - name: Verify the report
        run: probegate verify probe-report
      - name: Prune the cache
        run: probegate cache --prune 7
      - name: Save the caches, also after a red run
        if: ${{ !cancelled() }}
        uses: actions/cache/save@v4
        with:
          path: |
            ~/.cache/huggingface/hub
            ~/.cache/probegate
          key: probegate-${{ github.run_id }}-${{ github.run_attempt }}
      - name: Write the job summary
        if: ${{ !cancelled() && hashFiles('probe-report/report.md') != '' }}
        run: cat probe-report/report.md >> "$GITHUB_STEP_SUMMARY"
      - name: Upload the report
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: probe-report
          path: probe-report
