"""Streams a chat through the `openai` package.

python examples/openai_chat.py http://127.0.0.1:8000/v1
"""

import os
import sys

from openai import OpenAI

client = OpenAI(base_url=sys.argv[1], api_key=os.environ.get("BATON_API_KEY", "none"))
model = client.models.list().data[0].id
messages = [{"role": "user", "content": "Why does ice float?"}]
for chunk in client.chat.completions.create(model=model, messages=messages, max_tokens=24, stream=True):
    print(chunk.choices[0].delta.content, end="", flush=True)
print()
