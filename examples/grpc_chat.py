r"""Streams a chat over gRPC, with a client generated from `proto/`.

mkdir generated
python -m grpc_tools.protoc -Iproto --python_out=generated --grpc_python_out=generated \
    baton/v1/inference.proto
PYTHONPATH=generated python examples/grpc_chat.py 127.0.0.1:50051
"""

import sys

import grpc
from baton.v1.inference_pb2 import Chat, ChatMessage, GenerateRequest, Prompt
from baton.v1.inference_pb2_grpc import InferenceStub

chat = Chat(messages=[ChatMessage(role="user", content="Why does ice float?")])
with grpc.insecure_channel(sys.argv[1]) as channel:
    for reply in InferenceStub(channel).Generate(GenerateRequest(prompt=Prompt(chat=chat), max_tokens=24)):
        print(reply.text, end="", flush=True)
print(f"\n[{reply.usage.completion_tokens} tokens]")
