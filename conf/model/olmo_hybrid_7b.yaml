# The shape of OLMo Hybrid 7B as it was released, with no RoPE.
dim: 3840
layers: 32
heads: 30
kv_heads: 30
attention: [gdn, gdn, gdn, gqa]
norm_placement: [pre, pre, pre, post]
gdn:
  key_dim: 96
  value_dim: 192
  negative_eigenvalues: true
  norm_eps: 1.0e-5
ffn_dim: 11008
vocab_size: 100352
qk_norm: across_heads
nope_every: 1
norm_eps: 1.0e-6
