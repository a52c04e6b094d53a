apiVersion: v2
name: kvfence
description: A gateway that lets tenants share LLM servers without sharing a cache
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.27.0-0"
