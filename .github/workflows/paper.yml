# Needs a self-hosted runner labelled gpu, and the repository variable CLIPARTT_DATA.
name: Reproduce the papers

on: workflow_dispatch

permissions:
  contents: read

jobs:
  paper:
    runs-on: [self-hosted, gpu]
    timeout-minutes: 1440
    env:
      CLIPARTT_DATA: ${{ vars.CLIPARTT_DATA }}
    steps:
      - uses: actions/checkout@v4
        with:
          clean: false  # keeps the records of the last run, which this one resumes
      - run: make .venv/.dev
      - run: .venv/bin/clipartt reproduce all --profile paper --device cuda --workers gpus --time-limit 1320
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: report
          path: |
            reports/
            results/
