# The kernels of one transformer layer, sharing a budget: tunefleet tune transformer_layer.yaml
name: transformer layer
seconds: 60
workloads:
  - op: dense
    params: {m: 128, n: 768, k: 768, bias: true}
    name: projection
    weight: 4
  - tvmscript: attention_scores.py
    dims: {seq: 128}
  - softmax:m=1536,n=128
  - layer_norm:m=128,n=768
