# One worker on one GPU. With no GPU to spare a roll stops the old worker first, and requests wait
# for the new one.
model: Qwen/Qwen3-30B-A3B-FP8
coordinator:
  options:
    restart-wait: 900
worker:
  surge: false
