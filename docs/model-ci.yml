# For .github/workflows/ in a model's repository. It has not been run on GitHub.
name: model
on:
  pull_request:
  push: {tags: ["*@v*"]}
env:
  AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
  AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
  EDGEMAKE_GIT: ${{ vars.EDGEMAKE_GIT }} # the URL of edgemake's repository
jobs:
  model:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with: {fetch-depth: 0}
      - uses: astral-sh/setup-uv@v6
        with: {python-version: "3.11", activate-environment: true}
      - name: Install the locked toolchain, without CUDA
        run: |
          commit=$(sed -nE 's/^# edgemake==.*\+g([0-9a-f]+)\.code.*/\1/p' edgemake.lock)
          uv pip install --torch-backend cpu -r edgemake.lock "edgemake[s3] @ git+$EDGEMAKE_GIT@$commit"
      - name: Build, verify and hold to the gates
        if: github.ref_type != 'tag'
        run: dvc repro --pull && dvc metrics diff "origin/$GITHUB_BASE_REF"
      - name: Rebuild the release to the same bytes
        if: github.ref_type == 'tag'
        run: edgemake reproduce "$GITHUB_REF_NAME"
