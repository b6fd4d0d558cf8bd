# Written by `edgemake track NAME`. Recipes that need a gated model or an extra are left untracked.
stages:
  build-smollm2:
    cmd: edgemake track smollm2 --build
    deps:
    - edgemake.lock
    - pipeline/edgemake
    params:
    - recipes/smollm2.yaml:
    - conf/config.yaml:
    - conf/quant/auto.yaml:
    - conf/backend/xnnpack.yaml:
    - conf/quant/8da8w.yaml:
    - conf/quant/8da4w.yaml:
    outs:
    - artifacts/smollm2:
        persist: true
    metrics:
    - artifacts/smollm2.metrics.json:
        cache: false
        persist: true
artifacts:
  smollm2:
    path: artifacts/smollm2
    type: model
