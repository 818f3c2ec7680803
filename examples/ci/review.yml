# For GitHub Actions. Copy this file to .github/workflows/, and review.sh to .github/.
name: Review
on: pull_request
permissions:
  contents: read

jobs:
  review:
    # A fork's pull request gets no secrets.
    if: github.event.pull_request.head.repo.full_name == github.repository
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with: {ref: "${{ github.event.pull_request.head.sha }}", fetch-depth: 0, persist-credentials: false}
      - run: pipx install "$WHEEL"
        env: {WHEEL: "${{ vars.BACKSTAY_WHEEL }}"}  # where you keep your build of Backstay
      - uses: actions/cache/restore@v4
        with:
          path: ${{ runner.temp }}/store
          key: review-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: review-${{ github.run_id }}-
      - name: Review
        run: |
          export BACKSTAY_STORE="$RUNNER_TEMP/store/runs.db"
          .github/review.sh "origin/$GITHUB_BASE_REF" "$RUNNER_TEMP/review"
          cat "$RUNNER_TEMP/review/review.md" >>"$GITHUB_STEP_SUMMARY"
        env:
          ANTHROPIC_API_KEY: ${{ secrets.ANTHROPIC_API_KEY }}
          BACKSTAY_REDACT_KEY: ${{ secrets.BACKSTAY_REDACT_KEY }}  # the same on every runner
          BACKSTAY_LEASE_TIMEOUT: "20"  # a runner that is gone holds its run no longer than this
      - uses: actions/cache/save@v4
        if: always()
        with:
          path: ${{ runner.temp }}/store
          key: review-${{ github.run_id }}-${{ github.run_attempt }}
      - uses: actions/upload-artifact@v4
        with: {name: "review-${{ github.run_attempt }}", path: "${{ runner.temp }}/review"}
