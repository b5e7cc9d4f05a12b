# @package _global_
# `tiny` with Qwen3.5's layers: three of Gated DeltaNet to one of gated attention.
defaults:
  - tiny
  - override /model: hybrid

run:
  dir: runs/hybrid
