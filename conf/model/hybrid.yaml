# Qwen3.5's layers, with about the parameters of `tiny`.
dim: 128
layers: 4
heads: 4
kv_heads: 2
ffn_dim: 336
attention: [gdn, gdn, gdn, gqa]
gdn: {key_heads: 2}
attention_gate: true
qk_norm: true
zero_centered_norm: true
rope_dim: 8
