# @package _global_
# What nanochat kept of modded-nanogpt's speedrun, and short convolutions, at the size of `tiny`. transformers has no such model.
defaults:
  - tiny
  - override /model: speedrun

run:
  dir: runs/speedrun
optim:
  lr: 0.01
  clip: 0
  momentum_start: 0.85
  momentum: 0.97
  momentum_end: 0.9
  groups:
    scalar: {lr_scale: 0.1}
schedule:
  decay: 0.65
