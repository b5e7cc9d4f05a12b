# The shape of Qwen3.5-35B-A3B's language model, without multi-token prediction.
dim: 2048
layers: 40
heads: 16
kv_heads: 2
head_dim: 256
rope_dim: 64
attention: [gdn, gdn, gdn, gqa]
gdn:
  heads: 32
  key_heads: 16
  key_dim: 128
  value_dim: 128
ffn_dim: 512
vocab_size: 248320
qk_norm: true
attention_gate: true
zero_centered_norm: true
norm_eps: 1.0e-6
rope_theta: 10000000.0
moe:
  experts: 256
  top_k: 8
  ffn_dim: 512
  shared_experts: 1
  shared_gate: true
