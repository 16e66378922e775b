# Save as .github/workflows/fleet.yml. docs/git.md lists the variables and secrets that it needs.
name: fleet

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

defaults:
  run:
    shell: bash

env:
  FLEETD_SERVER: ${{ vars.FLEETD_SERVER }}
  FLEETD_FINGERPRINT: ${{ vars.FLEETD_FINGERPRINT }}
  FLEETD_TARBALL: ${{ vars.FLEETD_TARBALL }}
  FLEETD_TARBALL_SHA256: ${{ vars.FLEETD_TARBALL_SHA256 }}

jobs:
  plan:
    # A fork's pull request gets no secrets.
    if: github.event_name == 'pull_request' && github.event.pull_request.head.repo.full_name == github.repository
    runs-on: ubuntu-latest
    permissions:
      contents: read
      pull-requests: write
    steps:
      - uses: actions/checkout@v5
        with:
          submodules: recursive
      - name: Install fleetd
        run: &install |
          cd "$RUNNER_TEMP"
          curl --fail --silent --show-error --location --output fleetd.tar.gz "$FLEETD_TARBALL"
          echo "$FLEETD_TARBALL_SHA256  fleetd.tar.gz" | sha256sum --check
          mkdir fleetd
          tar --extract --file fleetd.tar.gz --directory fleetd --strip-components=1
          echo "$RUNNER_TEMP/fleetd/bin" >>"$GITHUB_PATH"
      - name: Plan
        env:
          TOKEN: ${{ secrets.FLEETD_PLANNER_TOKEN }}
        run: |
          printenv TOKEN | fleetd login "$FLEETD_SERVER" --fingerprint "$FLEETD_FINGERPRINT"
          fleetd plan --offline --out markdown >"$RUNNER_TEMP/plan.md"
      - name: Comment
        # A plan that fails says why, and the author needs that most.
        if: ${{ !cancelled() }}
        env:
          GH_TOKEN: ${{ github.token }}
          PULL_REQUEST: ${{ github.event.pull_request.html_url }}
        run: |
          if [ -s "$RUNNER_TEMP/plan.md" ]; then
            gh pr comment "$PULL_REQUEST" --body-file "$RUNNER_TEMP/plan.md"
          fi

  apply:
    if: github.event_name == 'push'
    runs-on: ubuntu-latest
    # Only this environment has the operator's token. Limit it to the main branch.
    environment: fleet
    concurrency: fleet
    steps:
      - uses: actions/checkout@v5
        with:
          submodules: recursive
      - name: Install fleetd
        run: *install
      - name: Apply
        env:
          TOKEN: ${{ secrets.FLEETD_OPERATOR_TOKEN }}
        run: |
          printenv TOKEN | fleetd login "$FLEETD_SERVER" --fingerprint "$FLEETD_FINGERPRINT"
          fleetd apply --yes
