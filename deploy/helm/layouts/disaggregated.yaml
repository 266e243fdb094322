# A prefill group of one GPU, and a generation group whose two ranks share a pod and so exchange
# tokens by CUDA IPC. The KV cache passes between pods, by NCCL. A roll needs three GPUs more.
model: Qwen/Qwen3-30B-A3B-FP8
groups:
  both:
    replicas: 0
  prefill:
    replicas: 1
  generation:
    replicas: 1
    ranksPerHost: 2
