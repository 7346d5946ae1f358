# The root that presets and your own YAML files extend. It sets nothing: the defaults are in schema/,
# so that whatever Hydra composes is known to be the user's. `--cfg job` prints the full result.
defaults:
  - _self_
