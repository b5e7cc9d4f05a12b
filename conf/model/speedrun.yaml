# `tiny`'s matrices and FLOPs, with nanochat's parts and a short convolution on each branch.
dim: 128
layers: 4
heads: 4
kv_heads: 2
ffn_dim: 576
activation: relu2
qk_norm: true
scale_embedding: true
value_embeddings_every: 2
residual_scalars: true
branch_conv: 4
zero_outputs: true
logit_softcap: 15
window: [32, 32, 32, 0]
