# One group of four ranks on two hosts, which exchange tokens by NCCL. It needs the LeaderWorkerSet
# controller, and a roll needs four GPUs more.
model: Qwen/Qwen3-235B-A22B-FP8
groups:
  both:
    hosts: 2
    ranksPerHost: 2
