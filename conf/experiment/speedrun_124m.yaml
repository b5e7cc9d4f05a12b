# @package _global_
# `speedrun` without its convolutions, at GPT-2's size on FineWeb, for one node of GPUs. Its rates follow nanochat's, and were not tuned here.
defaults:
  - gpt2_124m
  - override /model: speedrun_124m

run:
  dir: runs/speedrun_124m
data:
  seq_len: 2048
train:
  tokens: 1.5e9
  global_batch: 256
  micro_batch: 16
optim:
  lr: 3.6e-3
  clip: 0
  momentum_start: 0.85
  momentum: 0.97
  momentum_end: 0.9
  groups:
    embedding: {lr_scale: 3, weight_decay: 0}
schedule:
  decay: 0.65
