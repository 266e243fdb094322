apiVersion: v2
name: baton
description: An inference cluster for mixture-of-experts language models
version: 0.1.0
appVersion: 0.1.0
# For preStop's sleep action.
kubeVersion: ">=1.30.0-0"
