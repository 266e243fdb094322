#!/usr/bin/env python3
"""Time lone requests' second tokens on 127.0.0.1, and the copies that moved their KV.

    handoff.py [--port 8000] [--tokens 8192]

Run it against an aggregated cluster too: what a hand-off adds is the difference of the two gaps.
"""

import argparse
import json
import random
import statistics
import time
import urllib.request

REQUESTS = 5


def second_token_ms(base: str, model: str, tokens: int) -> float:
    prompt = random.choices(range(300, 30000), k=tokens)
    body = dict(model=model, prompt=prompt, max_tokens=4, temperature=0, ignore_eos=True)
    data = json.dumps(body | dict(stream=True, return_token_ids=True)).encode()
    request = urllib.request.Request(f"{base}/completions", data, {"Content-Type": "application/json"})
    arrivals = []
    for line in urllib.request.urlopen(request, timeout=60):
        if line.startswith(b"data: {"):
            arrivals += [time.monotonic()] * len(json.loads(line[6:])["choices"][0]["token_ids"])
    return 1e3 * (arrivals[1] - arrivals[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--tokens", type=int, default=8192)
    args = parser.parse_args()
    base = f"http://127.0.0.1:{args.port}/v1"

    def cluster() -> dict:
        return json.load(urllib.request.urlopen(f"{base}/cluster"))

    model = cluster()["model"]
    second_token_ms(base, model, args.tokens)
    before = cluster()["links"]
    gaps = [second_token_ms(base, model, args.tokens) for _ in range(REQUESTS)]
    print(f"tokens={args.tokens} second_token_ms={statistics.median(gaps):.2f}")
    for old, new in zip(before, cluster()["links"], strict=True):
        moved, micros = (new[key] - old[key] for key in ("bytes", "copy_micros"))
        print(f"{new['transport']}: {moved / REQUESTS / 1e6:.0f} MB each at {moved / micros / 1e3:.1f} GB/s")


if __name__ == "__main__":
    main()
