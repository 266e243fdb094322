# A task for lm-eval that any real model gets right, if its log-probabilities arrive in their places.
task: facts
dataset_path: json
dataset_kwargs:
  data_files:
    test: tests/clients/facts.jsonl
test_split: test
output_type: multiple_choice
doc_to_text: start
doc_to_choice: endings
doc_to_target: right
metric_list:
  - metric: acc
