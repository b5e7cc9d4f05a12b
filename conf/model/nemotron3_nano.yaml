# The shape of Nemotron 3 Nano 30B-A3B. Its 52 single layers make 29 blocks, six of them without experts.
dim: 2688
layers: 29
heads: 32
kv_heads: 2
head_dim: 128
attention: [
  mamba2, mamba2, mamba2, gqa,
  mamba2, mamba2, mamba2, gqa,
  mamba2, mamba2, mamba2, gqa,
  mamba2, mamba2, mamba2, gqa,
  mamba2, mamba2, mamba2, gqa,
  mamba2, mamba2, mamba2, mamba2, gqa,
  mamba2, mamba2, mamba2, mamba2,
]
feed_forward: [
  moe, moe, none, moe,
  moe, moe, none, moe,
  moe, moe, none, moe,
  moe, moe, none, moe,
  moe, moe, none, moe,
  moe, moe, moe, none, moe,
  moe, moe, moe, moe,
]
mamba2:
  heads: 64
  head_dim: 64
  state_dim: 128
  groups: 8
ffn_dim: 1856
activation: relu2
vocab_size: 131072
nope_every: 1
moe:
  experts: 128
  top_k: 6
  ffn_dim: 1856
  shared_experts: 1
  shared_ffn_dim: 3712
  score: sigmoid
  gate_scale: 2.5
  bias_rate: 0.001
  balance_loss: 0.0001
