"""Other people's clients against the cluster that `run` has started, which serves Granite."""

import json
import os
import subprocess
import sys

import openai
import pydantic
import pytest

URL, GRPC = os.environ["HTTP_URL"], os.environ["GRPC_ADDRESS"]
client = openai.OpenAI(base_url=f"{URL}/v1", api_key="none", max_retries=0)
MODEL = client.models.list().data[0].id
GREEDY = {"model": MODEL, "temperature": 0}


class Weather(pydantic.BaseModel):
    """Gives today's weather in a city."""

    city: str


class Capital(pydantic.BaseModel):
    city: str
    on_the_coast: bool


def asking(question):
    return [
        {"role": "system", "content": "You can call tools. Use one when it helps."},
        {"role": "user", "content": question},
    ]


def run(*command, **variables):
    return subprocess.run(
        command, env=os.environ | variables, check=True, stdout=subprocess.PIPE, text=True
    ).stdout


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_openai_gets_the_same_call_streamed_or_not(choice):
    tool = openai.pydantic_function_tool(Weather, name="get_weather")
    request = GREEDY | {
        "messages": asking("What's the weather in Zürich?"),
        "tools": [tool],
        "tool_choice": choice,
    }
    with client.chat.completions.stream(max_tokens=48, **request) as stream:
        streamed = stream.get_final_completion()
    for reply in streamed, client.chat.completions.parse(max_tokens=48, **request):
        [call] = reply.choices[0].message.tool_calls
        assert (call.function.name, call.function.parsed_arguments) == ("get_weather", Weather(city="Zürich"))
        assert reply.choices[0].finish_reason == "tool_calls"


def test_openai_sends_a_call_back_with_its_result():
    messages = asking("What's the weather in Oslo?")
    tools = [
        {"type": "function", "function": {"name": "get_weather", "parameters": Weather.model_json_schema()}}
    ]
    named = {"type": "function", "function": {"name": "get_weather"}}
    turn = (
        client.chat.completions.create(messages=messages, tools=tools, tool_choice=named, **GREEDY)
        .choices[0]
        .message
    )
    messages += [
        turn,
        {"role": "tool", "tool_call_id": turn.tool_calls[0].id, "content": "Snow, and -17 degrees."},
    ]
    reply = client.chat.completions.create(messages=messages, tools=tools, max_tokens=40, **GREEDY)
    assert "17" in reply.choices[0].message.content


def test_openai_parses_a_reply_that_follows_a_schema():
    messages = [{"role": "user", "content": "Which city is the capital of France?"}]
    reply = client.chat.completions.parse(messages=messages, response_format=Capital, max_tokens=48, **GREEDY)
    assert reply.choices[0].message.parsed.city == "Paris"


def test_openai_gets_choices_with_log_probabilities():
    messages = [{"role": "user", "content": "Name an animal."}]
    reply = client.chat.completions.create(
        model=MODEL,
        messages=messages,
        n=3,
        max_tokens=2,
        logprobs=True,
        top_logprobs=5,
        extra_body={"min_tokens": 2},
    )
    assert [len(choice.logprobs.content[1].top_logprobs) for choice in reply.choices] == [5, 5, 5]
    assert reply.usage.completion_tokens == 6


def test_openai_raises_a_refusal_with_its_field():
    with pytest.raises(openai.BadRequestError) as refusal:
        client.chat.completions.create(messages=asking("Why?"), n=1000, stream=True, **GREEDY)
    assert refusal.value.param == "n"


def test_the_examples_print_a_reply(tmp_path):
    outputs = [f"--{kind}_out={tmp_path}" for kind in ("python", "grpc_python")]
    run(sys.executable, "-m", "grpc_tools.protoc", "-Iproto", *outputs, "baton/v1/inference.proto")
    for printed in (
        run(sys.executable, "examples/openai_chat.py", f"{URL}/v1"),
        run(sys.executable, "examples/grpc_chat.py", GRPC, PYTHONPATH=str(tmp_path)),
        run(os.environ["RUST_EXAMPLE"], f"http://{GRPC}"),
    ):
        assert "ice" in printed.lower()


def test_grpcurl_generates_by_reflection():
    request = {
        "prompt": {"text": "The capital of France is"},
        "max_tokens": 8,
        "temperature": 0,
        "regex": " (Paris|Rome)",
    }
    printed = run("grpcurl", "-plaintext", "-d", json.dumps(request), GRPC, "baton.v1.Inference/Generate")
    replies = json.loads("[" + printed.replace("}\n{", "},{") + "]")
    assert "".join(reply.get("text", "") for reply in replies) == " Paris"
    assert replies[-1]["usage"]["completionTokens"] > 0


def test_aiperf_profiles_streamed_chats(tmp_path):
    load = "--isl 32 --osl 8 --request-count 4 --concurrency 2"
    counting = "--extra-inputs ignore_eos:true --use-server-token-count"
    # Without the last two it would scrape other ports of this machine.
    quiet = "--ui-type none --no-gpu-telemetry --no-server-metrics"
    options = f"--model {MODEL} --url {URL} --endpoint-type chat --streaming {load} {counting} {quiet}"
    run("aiperf", "profile", *options.split(), "--artifact-dir", str(tmp_path))
    results = json.loads((tmp_path / "profile_export_aiperf.json").read_text())
    assert (results["request_count"]["avg"], results["output_sequence_length"]["avg"]) == (4, 8)


def test_lm_eval_scores_a_task(tmp_path):
    arguments = f"model={MODEL},base_url={URL}/v1/completions,tokenizer_backend=huggingface,max_retries=1"
    options = f"--model local-completions --model_args {arguments} --batch_size 4 --output_path {tmp_path}"
    run("lm_eval", *options.split(), "--tasks", "tests/clients/facts.yaml", HF_DATASETS_CACHE=str(tmp_path))
    [results] = tmp_path.glob("*/results_*.json")
    assert json.loads(results.read_text())["results"]["facts"]["acc,none"] == 1
